"""One tool call while it is read, and what a format's reader must provide."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from dflash.chat.scanner import Scanner, Waits

OPENER, CLOSER = "<tool_call>", "</tool_call>"

Schemas = Mapping[str, Any]
"""The JSON schema of each tool's arguments, by the tool's name."""


class MalformedCallError(Exception):
    """The text from the call's start is no call. `end` is how far it was read."""

    def __init__(self, end: int) -> None:
        self.end = end


class OpenCall:
    """Collects a call's arguments as JSON text, and passes them on as they come if the tool is known.

    The text lacks its closing brace until the whole call has proved good, so that no part of it is valid JSON.
    """

    def __init__(self, schemas: Schemas, announce: Callable[[str], object], send: Callable[[str], object]) -> None:
        self.schemas, self._announce, self._send = schemas, announce, send
        self.name: str | None = None
        self._parts: list[str] = []

    @property
    def is_known(self) -> bool:
        return self.name in self.schemas

    @property
    def arguments(self) -> str:
        return "".join(self._parts) + "}"

    def begin(self, name: str) -> None:
        self.name = name
        if self.is_known:
            self._announce(name)
        self.add("{")

    def add(self, text: str) -> None:
        self._parts.append(text)
        if self.is_known:
            self._send(text)


@dataclass(frozen=True)
class CallFormat:
    """The way in which a family of models writes its tool calls."""

    name: str
    opener: str | None  # None if calls have no tag, and are the whole answer
    begins: Callable[[Scanner, int], Waits[bool]]
    """Tells whether the text at a position is meant as a call, and does not just mention the opener."""
    read: Callable[[Scanner, int, OpenCall], Waits[int]]
    """Reads such a call and returns its end, or raises `MalformedCallError`."""


def read_closer(text: Scanner, at: int) -> Waits[int]:
    """Returns the position after the closing tag. A model that has finished may have left it out."""
    end = yield from text.after(at, CLOSER)
    if end is None:
        end = yield from text.skip_space(at)
        if end < len(text.text) or text.cut_off:
            raise MalformedCallError(at)
    return end


def load_json(text: str) -> Any:
    """Parses JSON proper, which has no NaN. Any fault is a `ValueError`."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")
