"""Estimates the work of compiling a grammar, which cannot be stopped once it has begun.

At each place in a grammar, xgrammar tries all the tokens that could go on from there. A letter rules out nearly all of
the vocabulary at once, and a `.` rules out none. The weights were fitted to xgrammar 0.2.9's times.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from string import ascii_lowercase
from typing import NamedTuple

from xgrammar import Grammar

from dflash.errors import OptionError

MAX_COST = 150_000
MAX_COUNT = 2**31 - 1
MAX_PATTERN_COUNT = 2000

_RULE, _SKIPPABLE = 10, 10  # a character of a literal costs 1
_WORD_CLASS, _TEXT_CLASS = 60, 300  # a class with many letters, and one that also has the space
_MANY_LETTERS, _MANY_CHARACTERS = 8, 1000
_LOOP_SAVING = 4  # xgrammar has a short cut for a class that repeats without a count
_UNROLLED = 128  # the copies that xgrammar writes out for a count

_ONLY_IN_PATTERNS = re.compile(r"^\(\?i\)|(?<=\()\?P<\w+>")  # a schema can have these, and a regex cannot
_STRING = r'"(?:[^"\\]|\\.)*"'
_PART = re.compile(
    rf"Regex\((?P<pattern>{_STRING})[^)]*\)|(?P<text>{_STRING})|(?P<chars>\[(?:[^\]\\]|\\.)*\])(?P<loop>\*)?"
    r"|(?P<rule>[\w.-]+)(?:\{(?P<least>-?\d+), (?P<most>-?\d+)\})?|(?P<bar>\|)|(?P<lookahead>\(=)"
)
_CHARACTER = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = dict(zip("0abtnvfre", "\0\a\b\t\n\v\f\r\x1b", strict=True))

Part = re.Match[str]


class _Class(NamedTuple):
    ranges: list[tuple[str, str]]
    is_negated: bool

    def holds(self, character: str) -> bool:
        return any(low <= character <= high for low, high in self.ranges) != self.is_negated

    @property
    def weight(self) -> int:
        is_large = self.is_negated or sum(ord(high) - ord(low) for low, high in self.ranges) > _MANY_CHARACTERS
        if not is_large and sum(map(self.holds, ascii_lowercase)) < _MANY_LETTERS:
            return 1
        return _TEXT_CLASS if self.holds(" ") else _WORD_CLASS


@lru_cache(64)
def grammar_cost(structural_tag: str) -> int:
    return _Rules(Grammar.from_structural_tag(structural_tag), is_pattern=False).total()


def pattern_cost(pattern: str) -> int:
    """Raises a `RuntimeError` for what xgrammar cannot enforce. Inside a schema, it would pass over a look-ahead."""
    return _Rules(Grammar.from_regex(_ONLY_IN_PATTERNS.sub("", pattern)), is_pattern=True).total()


def check_cost(cost: int) -> None:
    if cost > MAX_COST:
        raise OptionError(
            f"it would take too long to compile: its cost is {cost:,}, and the limit is {MAX_COST:,}. Wide classes "
            "such as . cost the most, in each place and for each count; .* and .+ and a string's maxLength are cheap"
        )


class _Rules:
    """A grammar as xgrammar prints it: each rule is a choice of sequences, with no groups inside them."""

    def __init__(self, grammar: Grammar, is_pattern: bool) -> None:
        lines = (line.partition(" ::= ") for line in str(grammar).split("\n"))
        self._bodies = {name: body for name, _, body in lines if body}
        self._is_pattern = is_pattern  # its counts are all written out, also those of groups
        self._choices, self._of_rule = cache(self._read), cache(self._add_up)
        self._skipping = cache(self._cost_of_skipping)

    def total(self) -> int:
        """Rules that are alike compile once."""
        if self._is_pattern:
            return self._of_rule("root")
        unlike = {self._bodies[name].replace(f" {name})", " )"): name for name in self._bodies}
        return sum(map(self._of_rule, unlike.values()))

    def _read(self, name: str) -> list[list[Part]]:
        choices: list[list[Part]] = [[]]
        for part in _PART.finditer(self._bodies.get(name, "")):
            if part["lookahead"]:
                break
            if part["bar"]:
                choices.append([])
            else:
                choices[-1].append(part)
        return choices

    def _add_up(self, name: str) -> int:
        choices = self._choices(name)
        cost = sum(own for parts in choices for own in self._of_sequence(parts, name))
        loops = any(len(parts) == 2 and parts[0]["chars"] and parts[1]["rule"] == name for parts in choices)
        return _RULE + (cost // _LOOP_SAVING if loops else cost)

    def _of_sequence(self, parts: list[Part], owner: str) -> Iterator[int]:
        """After a part that can be empty, the next one is tried too. So a row of them costs its length squared."""
        skippable = 0
        for part, following in zip(parts, [*parts[1:], None], strict=False):
            if part["rule"] != owner:
                yield self._of_part(part, following)
            if own := self._skipping(part[0]):
                yield skippable
                skippable += own
            else:
                skippable = 0

    def _of_part(self, part: Part, following: Part | None) -> int:
        if part["text"]:
            return len(part["text"]) - 2
        if part["chars"]:
            return _class(part["chars"]).weight // (_LOOP_SAVING if part["loop"] else 1) + 1
        if part["pattern"]:
            return pattern_cost(_unescaped(part["pattern"][1:-1]))
        inner = self._of_rule(part["rule"]) if self._is_pattern else 0
        return self._of_count(part, following, inner) if part["least"] else inner + 1

    def _of_count(self, part: Part, following: Part | None, inner: int) -> int:
        least, most = int(part["least"]), int(part["most"])
        count, limit = max(least, most), MAX_PATTERN_COUNT if self._is_pattern else MAX_COUNT
        if count > limit or least < 0 or most < -1:
            raise OptionError(f"a count {'in a pattern ' * self._is_pattern}is above the limit of {limit:,}")
        (only, *others), *alternatives = (parts or [part] for parts in self._choices(part["rule"]))
        if others or alternatives or not only["chars"] or only["loop"]:
            return 1 + inner * min(count, _UNROLLED)
        repeated = _class(only["chars"])
        if self._is_pattern and count > _UNROLLED:
            return count * (_SKIPPABLE + repeated.weight // 8)
        after = _unescaped(following["text"][1:-1]) if following and following["text"] else ""
        if after and not repeated.holds(after[0]) and not self._is_pattern:  # as a string with a length is
            return _WORD_CLASS
        optional = 2 * min(max(0, most - least), _UNROLLED)
        return repeated.weight * (1 + optional + (least if count <= _UNROLLED else _UNROLLED))

    def _cost_of_skipping(self, printed: str) -> int:
        """Returns 0 for a part that cannot be empty."""
        (part,) = _PART.finditer(printed)
        choices = self._choices(part["rule"]) if part["rule"] else []
        has_empty_choice = any(all(one["text"] == '""' or one["loop"] for one in parts) for parts in choices)
        if not (part["loop"] or part["least"] == "0" or has_empty_choice):
            return 0
        firsts = [part, *(parts[0] for parts in choices if parts)]
        return max([_SKIPPABLE, *(_class(first["chars"]).weight for first in firsts if first["chars"])])


@lru_cache(1024)
def _class(printed: str) -> _Class:
    is_negated = printed.startswith("[^")
    ranges = _RANGE.findall(printed[1 + is_negated : -1])
    return _Class([(_unescaped(low), _unescaped(high or low)) for low, high in ranges], is_negated)


def _unescaped(printed: str) -> str:
    return "".join(
        chr(int(one[2:], 16)) if len(one) > 2 else _ESCAPES.get(one[1], one[1]) if len(one) == 2 else one
        for one in re.findall(_CHARACTER, printed)
    )
