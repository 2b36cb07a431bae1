"""Rows of an Excel workbook, through `openpyxl`."""

import io
import logging
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.tables import HEADER_LINES, Header, find_header, header_hint, named_rows, no_header
from dflash.prompts.text import MAX_BYTES, one_line_end

logger = logging.getLogger("dflash")


class _Sheet:
    """The text of a worksheet's cells. Rows and columns count from 1."""

    def __init__(self, values: Any, formulas: Any) -> None:
        self.title: str = values.title
        self.rows: dict[int, dict[int, str]] = defaultdict(dict)
        self.faults: dict[tuple[int, int], str] = {}
        """Why a cell has no text to read, by row and column."""
        # `iter_rows` would make every cell up to the last formatted one, which can be a million rows down.
        for (row, column), cell in values._cells.items():
            if cell.data_type == "e":
                self.faults[row, column] = f"cell {cell.coordinate} holds the error {cell.value}"
            elif cell.value is not None:
                self.rows[row][column] = _cell_text(cell.value)
            elif cell.data_type == "n" and formulas.cell(row, column).data_type == "f":
                self.faults[row, column] = (
                    f"cell {cell.coordinate} is a formula with no stored value; "
                    "save the workbook from a spreadsheet program, or store the cell as text"
                )
        for merged in values.merged_cells.ranges:  # a value that spans several rows belongs to each
            if text := self.rows.get(merged.min_row, {}).get(merged.min_col):
                for row in self.rows.keys() & range(merged.min_row, merged.max_row + 1):
                    self.rows[row][merged.min_col] = text
        self._width = max((max(cells) for cells in self.rows.values()), default=0)

    def cells(self, row: int) -> list[str]:
        return [self.rows[row].get(column, "") for column in range(1, self._width + 1)]

    def header(self, columns: tuple[str, ...]) -> Header | None:
        top = sorted(self.rows)[:HEADER_LINES]
        return find_header([[Header.of(row - 1, self.cells(row), columns)] for row in top], columns)


def workbook_rows(data: bytes, label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Returns the rows of the one visible sheet that has a prompt column."""
    sheets = _visible_sheets(data, label)
    found = [(sheet, header) for sheet in sheets if (header := sheet.header(columns))]
    if not found:
        raise PromptError(f"{label}: {no_header(columns)}, on any visible sheet. {header_hint(columns)}")
    if len(found) > 1:
        titles = " and ".join(repr(sheet.title) for sheet, _ in found)
        raise PromptError(f"{label}: the sheets {titles} each hold prompts; hide or remove all but one")
    sheet, header = found[0]
    if others := [repr(other.title) for other in sheets if other is not sheet and other.rows]:
        logger.warning(f"warning: {label}: only the sheet {sheet.title!r} is used, and not {', '.join(others)}")

    read = {column for column, name in enumerate(header.names, 1) if name in header.keys_read(columns)}
    for (row, column), fault in sheet.faults.items():
        if row > header.index + 1 and column in read:
            raise PromptError(f"{label}, row {row}: {fault}")
    body = ((f"row {row}", sheet.cells(row)) for row in sorted(sheet.rows) if row > header.index + 1)
    return named_rows(header, body, label, columns)


def _visible_sheets(data: bytes, label: str) -> list[_Sheet]:
    try:
        import openpyxl
    except ImportError:
        raise PromptError(f"{label} needs the `openpyxl` package: pip install 'dflash-engine[eval]'") from None
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            values = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data))
    except Exception as error:  # its zip and XML readers raise many kinds
        raise PromptError(f"{label} is a zip archive that does not load as an .xlsx workbook: {error}") from None
    return [_Sheet(sheet, formulas[sheet.title]) for sheet in values.worksheets if sheet.sheet_state == "visible"]


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that a spreadsheet shows
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return one_line_end(str(value).replace("_x000D_", "\r"))  # openpyxl leaves Excel's escape for a CR in the text
