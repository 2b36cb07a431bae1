"""Rows of CSV and TSV. Every cell is text.

The separator is the one that splits the header into known names. `csv.Sniffer` goes by counts of characters, which
title rows and the punctuation of prompts mislead.
"""

import csv
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dflash.errors import PromptError
from dflash.prompts.tables import HEADER_LINES, Header, find_header, header_hint, named_rows, no_header
from dflash.prompts.text import MAX_BYTES

_NO_SEPARATOR = "\0"  # no text holds it
_SEPARATORS = (_NO_SEPARATOR, "\t", ",", ";", "|")

logger = logging.getLogger("dflash")


class _Row(NamedTuple):
    line: int  # on which it starts, from 1
    last_line: int
    cells: list[str]


def find_csv_header(lines: list[str], columns: tuple[str, ...]) -> Header | None:
    def split(index: int, separator: str) -> Header:
        cells = next(csv.reader([lines[index][:50_000]], delimiter=separator, skipinitialspace=True))
        return Header.of(index, cells, columns, separator)

    filled = [index for index, line in enumerate(lines[:HEADER_LINES]) if line.strip(' \t,;|"')]
    return find_header([[split(index, separator) for separator in _SEPARATORS] for index in filled], columns)


def csv_rows(lines: list[str], label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    header = find_csv_header(lines, columns)
    if header is None:
        raise PromptError(
            f"{label}, line 1: {no_header(columns)}, here or in the next {HEADER_LINES - 1} lines; the file starts "
            f"with {lines[0]!r:.80}. {header_hint(columns)}. For one prompt a line, name the file .txt"
        )
    return named_rows(header, _cells(lines, header, label), label, columns)


def _cells(lines: list[str], header: Header, label: str) -> Iterator[tuple[str, list[str]]]:
    # If the header has spaces around its cells, the rows have them too.
    padded = any(cell != cell.strip() for cell in lines[header.index].split(header.separator))
    named = max(index for index, name in enumerate(header.names) if name) + 1
    for line, _, cells in _split(lines, header, padded, label):
        if any(cell.strip() for cell in cells[len(header.names) if header.width > 1 else named :]):
            raise PromptError(
                f"{label}, line {line}: there are more cells than the header's {named}; "
                f"put text that holds {header.separator!r} in double quotes"
            )
        yield f"line {line}", [cell.strip() for cell in cells] if padded else cells


def _split(lines: list[str], header: Header, padded: bool, label: str) -> list[_Row]:
    """Splits the lines below the header. Many programs write TSV with no quoting, so there a quote may be text."""
    rows, error = _parse(lines, header, padded, csv.QUOTE_MINIMAL)
    line = rows[-1].last_line + 1 if rows else header.index + 2  # of the error
    unclosed = error is not None and "end of data" in error
    if header.separator == "\t":
        merged = [row for row in rows if _may_be_several_rows(lines[row.line - 1 : row.last_line], header)]
        cut_short = unclosed and not any(map(str.strip, lines[line:]))
        if (error and not cut_short) or any(_share_a_column(lines[row.line - 1 : row.last_line]) for row in merged):
            unquoted, _ = _parse(lines, header, padded, csv.QUOTE_NONE)
            if all(len(row.cells) in (0, len(header.names)) for row in unquoted):
                if not error:
                    _warn_of_quotes(label, merged[0], "separate rows, and their quotes as text")
                return unquoted
        if merged and not error:
            _warn_of_quotes(label, merged[0], "one row with a quoted cell")
    if error:
        cause = "a quote opens here and never closes" if unclosed else "text follows a closing quote"
        raise PromptError(f'{label}, line {line}: {cause}; quote the whole cell, and write " inside it as ""')
    return rows


def _parse(lines: list[str], header: Header, padded: bool, quoting: Any) -> tuple[list[_Row], str | None]:
    """Returns the rows up to the first error, and that error."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # the default is less than one long prompt
    body = (f"{line.rstrip(' ') if padded else line}\n" for line in lines[header.index + 1 :])
    reader = csv.reader(body, delimiter=header.separator, strict=True, quoting=quoting, skipinitialspace=padded)
    rows, line = [], header.index + 2
    try:
        for cells in reader:
            rows.append(_Row(line, header.index + 1 + reader.line_num, cells))
            line = rows[-1].last_line + 1
    except csv.Error as error:
        return rows, str(error)
    return rows, None


def _may_be_several_rows(lines: list[str], header: Header) -> bool:
    """Says whether each line of a row that spans several would be a whole row, and is not just indented text."""
    if len(lines) == 1:
        return False
    split = [line.split("\t") for line in lines if line.strip()]
    return all(len(cells) == len(header.names) and bool(cells[0]) == bool(split[0][0]) for cells in split)


def _share_a_column(lines: list[str]) -> bool:
    """Says whether some column has one pattern in all the lines, as the ids `q9` and `q10` have."""

    def pattern(cell: str) -> str:
        return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))

    columns = zip(*(line.split("\t") for line in lines if line.strip()), strict=True)
    return any(column[0] and len(set(map(pattern, column))) == 1 for column in columns)


def _warn_of_quotes(label: str, row: _Row, reading: str) -> None:
    logger.warning(
        f"warning: {label}, lines {row.line} to {row.last_line} were read as {reading}. "
        "If that is wrong, save the prompts as CSV or JSONL"
    )
