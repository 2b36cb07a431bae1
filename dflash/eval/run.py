"""A run: what was measured, and with what. It holds all that a report needs, so reading it takes no model."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dflash.chat.reply import ANSWER, REASONING, TOOL_CALL
from dflash.request import FinishReason

DRAFTED, CORRECTED, UNDECIDED = "d", "c", "u"
PART_NAMES = {REASONING: "reasoning", ANSWER: "answer", TOOL_CALL: "tool call"}
Resolution = Literal["steps", "histogram", "totals"]


class Span(NamedTuple):
    """A piece of an answer. `drafted` is False where the target put its own token.

    It is None for the last token of a step that a stop or a limit may have cut: that one can be either.
    """

    text: str
    drafted: bool | None


@dataclass(frozen=True)
class RequestResult:
    """One request's answer and its acceptance. A comparison needs only the first four fields."""

    id: str
    token_ids: list[int]
    emitted: list[int]
    finish_reason: FinishReason
    nonfinite_drafts: int = 0
    category: str | None = None
    prompt_hash: str | None = None
    prompt_tokens: int = 0
    prompt: str = ""
    """The user's message. Where a prompt has several messages, each is led by its role."""
    text: str = ""
    marks: str = ""
    """`text` as counts of characters: in `c3d12u1`, 3 are corrected, 12 drafted and 1 undecided."""
    checked_drafts: int = 0
    """The drafts that the target verified in all steps, accepted or not."""
    plain_steps: int = 0
    """The steps in which speculation was off. Each emits one token."""
    resolution: Resolution = "steps"
    """What a server told of `emitted`: the steps in order, their histogram, or only their number and their sum."""
    wave: str | None = None
    """Set if a server's counters counted this request together with others, which have the same value.

    `emitted` is then this request's share of their steps, and it has no acceptance length of its own.
    """
    answer_tokens: int | None = None
    """The answer's length, if a server gave no `token_ids`."""
    parts: str = ""
    """A letter for each step: `r` if it began in the reasoning, `t` in a tool call, else `a`. Empty if all are `a`."""

    @property
    def acceptance_length(self) -> float | None:
        return sum(self.emitted) / len(self.emitted) if self.emitted and self.wave is None else None

    @property
    def token_count(self) -> int:
        return len(self.token_ids) if self.answer_tokens is None else self.answer_tokens

    @property
    def has_token_steps(self) -> bool:
        """Whether it is known which tokens each step gave."""
        return self.resolution == "steps" and self.answer_tokens is None

    @property
    def spans(self) -> list[Span]:
        """The pieces that make up `text`, each marked by whether it was drafted."""
        spans, start = [], 0
        for mark, count in re.findall(r"([dcu])(\d{1,9})", self.marks):
            spans.append(Span(self.text[start : start + int(count)], None if mark == UNDECIDED else mark == DRAFTED))
            start += int(count)
        return [span for span in (*spans, Span(self.text[start:], None)) if span.text]


@dataclass(frozen=True)
class Difference:
    """The first token at which a text differs from another, with the target's logit margin between the two."""

    position: int
    token: int
    expected: int
    margin: float | None = None
    """The logit of `expected` less that of `token`. Rounding gives one near 0. None if they were not finite."""


@dataclass(frozen=True)
class Speedup:
    """The result of decoding the same prompts with speculation off."""

    plain_tokens: int
    plain_seconds: float
    differences: dict[str, Difference]
    """The first difference of each request whose text is not that of plain decoding, by request id."""


@dataclass(frozen=True)
class Run:
    """The requests of one evaluation and its settings, whose keys `docs/eval.md` lists.

    `seconds` covers prefill and decoding, and no loading.
    """

    settings: dict[str, Any]
    requests: list[RequestResult]
    seconds: float | None = None
    speedup: Speedup | None = None

    def setting(self, *keys: str) -> Any:
        """Returns a nested setting such as `("hardware", "dtype")`, or None if the run does not record it."""
        return setting(self.settings, *keys)

    @property
    def is_remote(self) -> bool:
        return self.setting("server") is not None

    @property
    def drafted_nothing(self) -> bool:
        """Whether speculation was off in every step."""
        return all(request.plain_steps >= len(request.emitted) for request in self.requests)


def are_parts_of(emitted: Sequence[int], parts: Any) -> bool:
    return isinstance(parts, str) and len(parts) in (0, len(emitted)) and set(parts) <= PART_NAMES.keys()


def setting(settings: Any, *keys: str) -> Any:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each setting that is set, as text, under a key such as `hardware.dtype`."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flat_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_lists(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict for `asdict` with lists for tuples, since settings must equal what comes back from JSON."""
    return {key: list(value) if isinstance(value, tuple) else value for key, value in entries}


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of two texts' common prefix, in tokens."""
    if first == second:
        return len(first)
    unequal = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unequal, min(len(first), len(second)))
