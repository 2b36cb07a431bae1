"""Rows of CSV and TSV. The header says which separator a file uses. Every cell is text."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.rows import CONVERSATION_KEYS, KNOWN_KEYS, PROMPT_KEYS, WANTED, plain_key
from dflash.prompts.text import MAX_BYTES

HEADER_LINES = 50  # titles and notes may fill the lines above the header

_NO_SEPARATOR = "\0"  # no text holds it
_SINGULAR = {"prompts": "prompt", "questions": "question"}


@dataclass(frozen=True)
class Header:
    index: int  # of its line
    separator: str
    names: list[str]
    padded: bool  # with spaces around its cells, which the rows then have too

    @property
    def known(self) -> int:
        return len(KNOWN_KEYS.intersection(self.names))

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(lines: list[str]) -> Header | None:
    """The first line that names a prompt column, unless that is a one-word title above a fuller header."""
    filled = [index for index, line in enumerate(lines[:HEADER_LINES]) if line.strip(' \t,;|"')]
    found = [header for index in filled if (header := _as_header(lines[index], index))]
    if found and found[0].width == 1:
        below = filled[filled.index(found[0].index) + 1 :][:1]
        return next((header for header in found[1:] if header.known > 1 or header.index in below), found[0])
    return found[0] if found else None


def _as_header(line: str, index: int) -> Header | None:
    headers = []
    for separator in (_NO_SEPARATOR, "\t", ",", ";", "|"):
        cells = next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True))
        names = [_SINGULAR.get(name, name) for name in map(plain_key, cells)]
        if any(name in PROMPT_KEYS for name in names):
            padded = any(cell != cell.strip() for cell in line.split(separator))
            headers.append(Header(index, separator, names, padded))
    return max(headers, key=lambda header: (header.known, len(header.names)), default=None)


def table_rows(lines: list[str], label: str) -> Iterator[tuple[str, Any]]:
    header = find_header(lines)
    if header is None:
        raise PromptError(
            f"{label}, line 1: no header names a column {WANTED}, here or in the next {HEADER_LINES - 1} lines; "
            f"the file starts with {lines[0]!r:.80}. Add a header, or name the file .txt for one prompt a line"
        )
    for name in KNOWN_KEYS.intersection(header.names):
        if header.names.count(name) > 1:
            raise PromptError(f"{label}, line {header.index + 1}: two columns are named {name}")
    named = max(index for index, name in enumerate(header.names) if name) + 1
    for line, cells in _split(lines, header, label):
        if any(cell.strip() for cell in cells[len(header.names) if header.width > 1 else named :]):
            raise PromptError(
                f"{label}, line {line}: there are more cells than the header's {named}; "
                f"put text that holds {header.separator!r} in double quotes"
            )
        if header.width > 1 and [plain_key(cell[:99].lstrip("\ufeff")) for cell in cells] == header.names:
            continue  # files that were joined repeat their header
        row: dict[str, Any] = dict.fromkeys(header.names, "")
        row.update(zip(header.names, map(str.strip, cells) if header.padded else cells, strict=False))
        for key in CONVERSATION_KEYS:
            if row.get(key, "").lstrip().startswith("["):
                row[key] = _list_in(row[key].strip(), f"{label}, line {line}: {key}")
        yield f"line {line}", row


def _split(lines: list[str], header: Header, label: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[tuple[int, Any]]:
    """The cells of each row below the header, with the line on which the row starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # the default is less than one long prompt
    body = (f"{line.rstrip(' ') if header.padded else line}\n" for line in lines[header.index + 1 :])
    reader = csv.reader(body, delimiter=header.separator, strict=True, quoting=quoting, skipinitialspace=header.padded)
    rows, line = [], header.index + 2
    try:
        for cells in reader:
            rows.append((line, cells))
            line = header.index + 2 + reader.line_num
    except csv.Error as error:
        unclosed = "end of data" in str(error)
        if header.separator == "\t" and not unclosed:  # many programs write TSV with no quoting at all
            rows = _split(lines, header, label, csv.QUOTE_NONE)
            if all(len(cells) in (0, len(header.names)) for _, cells in rows):
                return rows
        cause = "a quote opens here and never closes" if unclosed else "text follows a closing quote"
        raise PromptError(f'{label}, line {line}: {cause}; quote the whole cell, and write " inside it as ""') from None
    return rows


def _list_in(cell: str, where: str) -> Any:
    """A list as JSON, or as pandas writes it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints a list with no commas, and Python would read its strings as one.
    if not re.search(r"""(?<!\\)['"]\s+['"]""", cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(cell)))
    raise PromptError(f"{where} starts with [ but is not a JSON list")
