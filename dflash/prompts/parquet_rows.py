"""Rows of a Parquet file, through `pyarrow`."""

from collections.abc import Iterator, Mapping
from typing import Any

from dflash.errors import PromptError


def parquet_rows(data: bytes, label: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise PromptError(f"{label} needs the `pyarrow` package: pip install 'dflash-engine[eval]'") from None
    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", from_arrow(row)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise PromptError(f"{label} is damaged, or is not Parquet: {error}") from None


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the row as JSON would hold it."""
    return {name: _json_value(value) for name, value in row.items()}


def _json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        # Arrow gives all structs in a column the same fields, so each tool would get the others' parameters as nulls.
        return {key: _json_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, bytes):  # some writers do not mark their strings as such; anything else is no text
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
