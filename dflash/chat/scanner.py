"""Reads a text that is still growing.

A parser is a generator that yields whenever it needs more text. Each method here waits until its result is certain, so
a parser that is built on them gives one result, however the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")

Waits = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_ANY_SPACE = re.compile(f"[{SPACE}]*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.cut_off = False  # it has ended, and not because the model had finished

    def skip_space(self, at: int) -> Waits[int]:
        """Returns the first position from `at` on that holds no white space, or the end of the whole text."""
        while True:
            if space := _ANY_SPACE.match(self.text, at):
                at = space.end()
            if at < len(self.text) or self.ended:
                return at
            yield

    def after(self, at: int, *tags: str) -> Waits[int | None]:
        """Returns the position after these tags, if they come next. White space may stand before each."""
        for tag in tags:
            at = yield from self.skip_space(at)
            while not self.ended and len(self.text) - at < len(tag) and tag.startswith(self.text[at:]):
                yield
            if not self.text.startswith(tag, at):
                return None
            at += len(tag)
        return at

    def find(self, at: int, *tags: str, sink: Sink | None = None) -> Waits[tuple[int, str | None]]:
        """Returns where the first of these tags begins and which it is, or else the end of the whole text and None.

        `sink` gets the text before that place, as soon as it cannot be the start of a tag.
        """
        while True:
            found = _pattern(tags, self.ended).search(self.text, at)
            end = found.start() if found else len(self.text)
            if sink and end > at:
                sink(self.text[at:end])
            at = end
            if found and found[1]:
                return at, found[1]
            if self.ended:
                return at, None
            yield


@cache
def _pattern(tags: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches a whole tag as group 1. While the text grows, it also matches the start of one at the text's end."""
    whole = "|".join(map(re.escape, tags)) or "(?!)"
    starts = "|".join(sorted({re.escape(tag[:size]) for tag in tags for size in range(1, len(tag))}))
    return re.compile(f"({whole})" if ended or not starts else rf"({whole})|(?:{starts})\Z")
