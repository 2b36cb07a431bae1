"""Turns a server's counts into our one definition: tokens per verify step, after the first token and up to the stop.

Other engines count a step's accepted drafts before a stop cuts them, and leave out the steps that drafted nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from dflash.eval.run import Resolution


@dataclass(frozen=True)
class Counts:
    """What a server says of some verify steps. With no steps, it says that it drafted nothing."""

    steps: list[int] = field(default_factory=list)
    """The tokens that each gave, the target's own included."""
    resolution: Resolution = "steps"
    drafted: int = 0

    @classmethod
    def of_histogram(cls, histogram: Sequence[int], drafted: int) -> "Counts":
        """Entry j of `histogram` counts the steps that accepted exactly j drafts."""
        return cls([1 + drafts for drafts, steps in enumerate(histogram) for _ in range(steps)], "histogram", drafted)

    @classmethod
    def of_totals(cls, steps: int, tokens: int, drafted: int) -> "Counts":
        return cls(_even(max(tokens, steps), steps), "totals", drafted)


class Steps(NamedTuple):
    """The fields of a `RequestResult` that counts fill."""

    emitted: list[int]
    resolution: Resolution
    checked_drafts: int
    plain_steps: int


def fitted(counts: Counts, tokens: int) -> Steps:
    """Returns the steps of an answer of so many tokens."""
    room, steps, resolution = max(tokens - 1, 0), list(counts.steps), counts.resolution
    plain = max(room - sum(steps), 0)
    if plain and steps and resolution == "steps":
        resolution = "histogram"  # nothing tells where among the others the plain steps came
    steps += [1] * plain
    if resolution == "totals":
        return Steps(_even(room, min(len(steps), room)), resolution, counts.drafted, plain)
    while (surplus := sum(steps) - room) > 0:
        last = len(steps) - 1
        if resolution == "histogram":  # the step that was cut is one that is longer than the surplus
            last = next((at for at, count in enumerate(steps) if count > surplus), last)
        if steps[last] > surplus:
            steps[last] -= surplus
        else:
            del steps[last]
    return Steps(steps, resolution, counts.drafted, plain)


def shared_out(counts: Counts, tokens: Sequence[int]) -> list[Steps]:
    """Returns the steps of answers that were counted together. Each gets its share by length, so only sums are true."""
    if len(tokens) == 1:
        return [fitted(counts, tokens[0])]
    rooms = [max(count - 1, 0) for count in tokens]
    whole = fitted(Counts.of_totals(len(counts.steps), sum(counts.steps), counts.drafted), 1 + sum(rooms))
    first_steps = [min(room, 1) for room in rooms]
    later_steps = _shares(max(len(whole.emitted) - sum(first_steps), 0), [max(room - 1, 0) for room in rooms])
    steps = [first + later for first, later in zip(first_steps, later_steps, strict=True)]
    shares = zip(rooms, steps, _shares(counts.drafted, steps), _shares(whole.plain_steps, steps), strict=True)
    return [Steps(_even(room, own), "totals", drafted, plain) for room, own, drafted, plain in shares]


def _even(tokens: int, steps: int) -> list[int]:
    return _shares(tokens, [1] * steps)


def _shares(total: int, weights: Sequence[int]) -> list[int]:
    """Splits a whole number in proportion to the weights."""
    whole = sum(weights) or 1
    edges = [total * reached // whole for reached in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(edges)]
