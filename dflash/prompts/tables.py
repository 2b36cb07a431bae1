"""What CSV files, Markdown tables and worksheets share: finding the header, and naming each row's cells by it."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import (
    COMPANION_KEYS,
    CONVERSATION_KEYS,
    FALLBACK_KEYS,
    FORMAT_HINT,
    KNOWN_KEYS,
    PROMPT_KEYS,
    TOOL_KEYS,
    WANTED,
    plain_key,
)

HEADER_LINES = 50  # titles and notes may fill the lines above the header

_SINGULAR = {"prompts": "prompt", "questions": "question"}


@dataclass(frozen=True)
class Header:
    index: int  # of its line, from 0
    cells: list[str]
    names: list[str]  # the cells as plain keys
    separator: str

    @classmethod
    def of(cls, index: int, cells: list[str], columns: Collection[str], separator: str = "") -> "Header":
        names = [name if name in columns else _SINGULAR.get(name, name) for name in map(plain_key, cells)]
        return cls(index, cells, names, separator)

    @property
    def known(self) -> int:
        return len(KNOWN_KEYS.intersection(self.names))

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def has(self, keys: Collection[str]) -> bool:
        return any(name in keys for name in self.names)

    def keys_read(self, columns: Collection[str]) -> frozenset[str]:
        """Returns the plain keys whose cells can reach a record."""
        return COMPANION_KEYS.union(columns or (PROMPT_KEYS if self.has(PROMPT_KEYS) else FALLBACK_KEYS))


def find_header(lines: Sequence[Sequence[Header]], columns: Collection[str]) -> Header | None:
    """Returns the line that names the prompt's column. `lines` has each way to split each line that is not empty."""
    if columns:
        return _first_with(lines, columns, lambda header: len(set(columns).intersection(header.names)))
    usual = _first_with(lines, PROMPT_KEYS, lambda header: header.known)
    fallback = _first_with(lines, FALLBACK_KEYS, lambda header: header.known)
    if usual and fallback and fallback.index < usual.index and fallback.width >= max(usual.width, 2):
        return fallback  # `usual` is a row of data in which a cell says "question"
    return usual or fallback


def _first_with(
    lines: Sequence[Sequence[Header]], keys: Collection[str], score: Callable[[Header], int]
) -> Header | None:
    """Returns the first line that names one of `keys`, unless that is a one-word title above a fuller header."""
    found = {}
    for position, splits in enumerate(lines):
        if fitting := [header for header in splits if header.has(keys)]:
            found[position] = max(fitting, key=lambda header: (score(header), len(header.names)))
    if not found:
        return None
    (top, first), *later = found.items()
    if first.width > 1:
        return first
    return next((header for position, header in later if score(header) > 1 or position == top + 1), first)


def no_header(columns: Collection[str]) -> str:
    """Returns the cause for a table in which no header was found."""
    return f"no header names a column {' or '.join(columns) or WANTED}"


def header_hint(columns: Collection[str]) -> str:
    return "Add a header, or correct prompt_format" if columns else f"Add a header, or {FORMAT_HINT}"


def named_rows(
    header: Header, rows: Iterable[tuple[str, list[str]]], label: str, columns: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row as a dict, with its place. A column that is not read keeps the spelling of its header."""
    read = header.keys_read(columns)
    keys: list[str] = []
    for number, (cell, name) in enumerate(zip(header.cells, header.names, strict=True), 1):
        key = name if name in read else cell.strip()
        if name in read and key in keys:
            raise PromptError(f"{label}, line {header.index + 1}: two columns are named {name}")
        keys.append(key if key and key not in keys else f"column {number}")
    for place, cells in rows:
        if header.width > 1 and [plain_key(cell[:99].lstrip("\ufeff")) for cell in cells] == header.names:
            continue  # files that were joined repeat their header
        row: dict[str, Any] = dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False))
        for key in (*CONVERSATION_KEYS, *TOOL_KEYS):
            if key in columns or not row.get(key, "").lstrip().startswith("["):
                continue
            if (entries := _list_in(row[key].strip())) is not None:
                row[key] = entries
            elif key in CONVERSATION_KEYS:
                raise PromptError(f"{label}, {place}: {key} starts with [ but is not a JSON list")
        yield place, row


def _list_in(cell: str) -> Any:
    """Returns the list in a cell, written as JSON or as pandas writes it. It returns None if there is none."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints a list with no commas, and Python would read its strings as one.
    if not re.search(r"""(?<!\\)['"]\s+['"]""", cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(cell)))
    return None
