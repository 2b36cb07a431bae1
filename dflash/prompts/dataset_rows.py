"""Rows of a data set on the hub or in a folder, through `datasets`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import FALLBACK_KEYS, KNOWN_KEYS, PROMPT_KEYS, WANTED, plain_key
from dflash.prompts.parquet_rows import from_arrow


@dataclass(frozen=True)
class DataSet:
    path: str
    config: str | None = None
    split: str | None = None
    column: str | None = None
    wording: tuple[str, str] = ("", "")  # before and after the column's text
    category: str | None = None  # a column

    def with_parts(self, parts: list[str]) -> "DataSet":
        """Returns a copy with the config, split and column that a name gives after its colons."""
        given: dict[str, Any] = dict(zip(("config", "split", "column"), parts, strict=False))
        return replace(self, **{key: value for key, value in given.items() if value})


# Splits and wording are those of the DFlash paper's benchmark. Acceptance depends on every character of them.
_MATHS = ("", "\nPlease reason step by step, and put your final answer within \\boxed{}.")
_CODE = ("Write a solution to the following problem and make sure that it passes the tests:\n```python\n", "\n```")
NAMED = {
    "gsm8k": DataSet("openai/gsm8k", "main", "test", "question", _MATHS),
    "math500": DataSet("HuggingFaceH4/MATH-500", None, "test", "problem", _MATHS, category="subject"),
    "humaneval": DataSet("openai/openai_humaneval", None, "test", "prompt", _CODE),
    "mbpp": DataSet("google-research-datasets/mbpp", "sanitized", "test", "prompt"),
    "mt-bench": DataSet("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt"),
}


def dataset_rows(wanted: DataSet, label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the rows. `columns` are those that `prompt_format` names, which then replaces a named set's wording."""
    data = _load(wanted, label)
    names = data.column_names
    # Other columns may be images or audio, which are slow to decode.
    keys = {
        field.name: field.name
        for field in data.data.schema
        if plain_key(field.name) in (*KNOWN_KEYS, *columns) or _is_textual(field.type)
    }
    has_prompt = any(plain_key(name) in (*PROMPT_KEYS, *FALLBACK_KEYS, "body") for name in names)
    if not columns and wanted.column in names:
        keys = {name: name for name in keys if plain_key(name) not in PROMPT_KEYS} | {wanted.column: "prompt"}
    elif not columns and (wanted.column or not has_prompt):
        raise PromptError(
            f"{label} has no column {wanted.column or WANTED}, only {', '.join(names)}; "
            f"choose one as in {wanted.path}:{wanted.config or ''}:{wanted.split or ''}:{names[0]}"
        )
    before, after = ("", "") if columns else wanted.wording
    for number, found in enumerate(data.select_columns(list(keys) or names), 1):
        row = from_arrow({keys.get(name, name): value for name, value in found.items()})
        if wanted.category in row:
            row["category"] = row[wanted.category]
        if isinstance(row.get("prompt"), str):
            row["prompt"] = before + row["prompt"] + after
        yield f"row {number}", row


def _is_textual(arrow_type: Any) -> bool:
    return "string" in str(arrow_type) and "binary" not in str(arrow_type)


def _load(wanted: DataSet, label: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise PromptError(f"{label} needs the `datasets` package: pip install 'dflash-engine[eval]'") from None
    try:
        if any((Path(wanted.path) / name).is_file() for name in ("dataset_dict.json", "state.json")):
            if wanted.config:
                raise ValueError("a folder from save_to_disk has no configs")
            splits = datasets.load_from_disk(wanted.path)
        else:
            splits = datasets.load_dataset(wanted.path, wanted.config)
    except Exception as error:  # its readers and the hub's client raise many kinds
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())[:600] or type(error).__name__
        raise PromptError(f"{label} does not load: {cause}") from None
    if not isinstance(splits, dict):
        splits = {str(splits.split or "train"): splits}
    usual = [name for name in ("test", "validation", "train") if name in splits]
    split = wanted.split or next(iter(splits if len(splits) == 1 else usual), None)
    if split not in splits:
        raise PromptError(
            f"{label} has the splits {', '.join(splits)}; "
            f"choose one as in {wanted.path}:{wanted.config or ''}:{next(iter(splits))}"
        )
    return splits[split]
