"""Rows of JSON and JSONL. One scanner reads both, so either may carry the other's extension."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.keys import FALLBACK_KEYS, KNOWN_KEYS, PROMPT_KEYS, has_key, plain_key
from dflash.prompts.messages import is_message
from dflash.prompts.rows import holds_prompt, with_shared_fields

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks inside


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value and plain_key(key) in (*KNOWN_KEYS, "role", "content"):
                raise ValueError(f"{key} is given twice, with different values")
    return found


class _Scanner:
    """Reads JSON values one by one. Between them it rests on a character that is not a space, and knows its line."""

    def __init__(self, text: str, label: str) -> None:
        self.text, self.label = text, label
        self.at, self.line = 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)
        self._move_to(0)

    @property
    def next(self) -> str:
        return self.text[self.at : self.at + 1]

    def _move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        assert space
        self.line += self.text.count("\n", self.at, space.end())
        self.at = space.end()

    def take(self, mark: str) -> bool:
        found = self.next == mark
        if found:
            self._move_to(self.at + 1)
        return found

    def error(self, cause: str) -> PromptError:
        return PromptError(f"{self.label}, line {self.line}: {cause}")

    def row(self) -> tuple[str, Any]:
        place = f"line {self.line}"
        try:
            value, end = self._decoder.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            found = self.text[error.pos : error.pos + 40].partition("\n")[0]
            if found:
                cause += f", at {found!r}"
            raise self.error(f"this is not valid JSON: {cause}") from None
        except RecursionError:
            raise self.error("this is nested too deeply") from None
        except ValueError as error:
            raise self.error(str(error)) from None
        self._move_to(end)
        return place, value

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yields the entries of a list whose opening bracket has been taken."""
        number = 0
        while not self.take("]"):
            number += 1
            place, value = self.row()
            yield f"{place}, item {number}", value
            if not self.take(",") and self.next != "]":
                raise self.error("expected a comma or ]" if self.next else "the file ends inside its list")


def json_rows(text: str, label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    scanner = _Scanner(text, label)
    if scanner.take("[") and (scanner.next == "]" or not _starts_conversation(scanner.row()[1], columns)):
        scanner = _Scanner(text, label)
        scanner.take("[")
        entries = list(scanner.items())
        if scanner.next:
            raise scanner.error('more follows the list of prompts; for several turns a line, write {"turns": [...]}')
        yield from entries
        return
    scanner, first = _Scanner(text, label), True
    while scanner.next:
        place, value = scanner.row()
        scanner.take(",")
        if first and not scanner.next and isinstance(value, dict):
            yield from _sole_object(place, value, label, columns)
        else:
            yield place, value
        first = False


def _starts_conversation(entry: Any, columns: tuple[str, ...]) -> bool:
    """Says whether a list that starts with `entry` is one conversation. A row, too, may have a column `role`."""
    if not is_message(entry) or has_key(entry, columns):
        return False
    return has_key(entry, ("content", "value", "text")) or not has_key(entry, FALLBACK_KEYS)


def _sole_object(place: str, value: dict[str, Any], label: str, columns: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the rows of a file that is one object: a pandas table, a wrapper such as `{"data": [...]}`, or a row."""

    def is_row(entry: Any) -> bool:
        return has_key(entry, columns) if columns else holds_prompt(entry)

    if (table := _pandas_rows(value, f"{label}, {place}", is_row)) is not None:
        yield from ((f"row {number}", row) for number, row in enumerate(table, 1))
        return
    lists = {key: entries for key, entries in value.items() if isinstance(entries, list) and entries}
    for key, entries in lists.items():
        if plain_key(key) in ("prompt", "question") and len(entries) > 1 and isinstance(entries[0], str):
            raise PromptError(
                f'{label}, {place}: {key} holds a list; name it "prompts", or "turns" if it is one conversation'
            )
    # The surest sign decides: rows with a prompt key, then this object's own, then a telling name, then any rows.
    sure_keys = columns or PROMPT_KEYS
    of_prompts = [key for key, entries in lists.items() if has_key(entries[0], sure_keys)]
    wrapped = [key for key in lists if key in of_prompts or plain_key(key) in ("prompts", "questions", "data")]
    if has_key(value, sure_keys) and not of_prompts:
        wrapped = []
    elif not wrapped and not is_row(value):
        wrapped = [key for key, entries in lists.items() if is_row(entries[0])]
    if not wrapped:
        yield place, value
    elif len(wrapped) > 1:
        raise PromptError(f"{label}, {place}: {' and '.join(map(repr, wrapped))} each hold prompts; keep one list")
    else:
        beside = {key: part for key, part in value.items() if key != wrapped[0]}
        for number, entry in enumerate(lists[wrapped[0]], 1):
            yield f"item {number} of {wrapped[0]!r}", with_shared_fields(entry, beside)


def _pandas_rows(value: dict[str, Any], where: str, is_row: Callable[[Any], bool]) -> list[dict[str, Any]] | None:
    """Returns the rows of what `DataFrame.to_json` writes with the orient split, index or columns, and else None."""
    names, data = value.get("columns", value.get("headers")), value.get("data")
    if isinstance(names, list) and isinstance(data, list) and all(isinstance(cells, list) for cells in data):
        keys = [str(name) for name in names]
        for key in keys:
            if keys.count(key) > 1:
                raise PromptError(f"{where}: two columns are named {key}")
        for number, cells in enumerate(data, 1):
            if len(cells) != len(keys):
                raise PromptError(f"{where}: row {number} of data has {len(cells)} cells, for {len(keys)} columns")
        return [dict(zip(keys, cells, strict=True)) for cells in data]

    parts = list(value.values())
    if not parts or not all(isinstance(part, dict) and not is_message(part) for part in parts):
        return None
    if all(map(is_row, parts)):
        return parts if len(parts) > 1 or not is_row(value) else None
    if is_row(value) and all(part.keys() == parts[0].keys() for part in parts):
        return [{name: column[index] for name, column in value.items()} for index in parts[0]]
    return None
