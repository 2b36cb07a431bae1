"""Rows of JSON and JSONL. One scanner reads both, so either may carry the other's extension."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash.errors import PromptError
from dflash.prompts.rows import KNOWN_KEYS, holds_prompt, is_message, plain_key

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks inside


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value and plain_key(key) in (*KNOWN_KEYS, "role", "content"):
                raise ValueError(f"{key} is given twice, with different values")
    return found


class _Scanner:
    """Always rests on a character that is not a space, and knows its line."""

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
            raise self.error(f"this is not valid JSON: {cause}" + f", at {found!r}" * bool(found)) from None
        except RecursionError:
            raise self.error("this is nested too deeply") from None
        except ValueError as error:
            raise self.error(str(error)) from None
        self._move_to(end)
        return place, value

    def items(self) -> Iterator[tuple[str, Any]]:
        """The entries of a list whose opening bracket has been taken."""
        number = 0
        while not self.take("]"):
            number += 1
            place, value = self.row()
            yield f"{place}, item {number}", value
            if not self.take(",") and self.next != "]":
                raise self.error("expected a comma or ]" if self.next else "the file ends inside its list")


def json_rows(text: str, label: str) -> Iterator[tuple[str, Any]]:
    scanner = _Scanner(text, label)
    if scanner.take("[") and (scanner.next == "]" or not is_message(scanner.row()[1])):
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
            yield from _sole_object(place, value, label)
        else:
            yield place, value
        first = False


def _sole_object(place: str, value: dict[str, Any], label: str) -> Iterator[tuple[str, Any]]:
    """A file that is one object is one prompt, or wraps the list of them: `{"data": [...]}`."""
    lists = {key: entries for key, entries in value.items() if isinstance(entries, list) and entries}
    for key, entries in lists.items():
        if plain_key(key) in ("prompt", "question") and len(entries) > 1 and isinstance(entries[0], str):
            raise PromptError(f'{label}, {place}: {key} holds a list; name it "prompts", or "turns" if it is one talk')
    wrapped = [
        key
        for key, entries in lists.items()
        if plain_key(key) in ("prompts", "questions", "data") or holds_prompt(entries[0])
    ]
    if (holds_prompt(value) and not any(holds_prompt(lists[key][0]) for key in wrapped)) or not wrapped:
        yield place, value
    elif len(wrapped) > 1:
        raise PromptError(f"{label}, {place}: {' and '.join(map(repr, wrapped))} each hold prompts; keep one list")
    else:
        for number, entry in enumerate(lists[wrapped[0]], 1):
            yield f"item {number} of {wrapped[0]!r}", entry
