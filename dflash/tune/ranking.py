"""Ranks candidates by throughput, says how sure the differences are, and chooses one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dflash.eval.intervals import Interval, log_ratio_half_width, t_quantile
from dflash.tune.candidate import Candidate


class Ratio(NamedTuple):
    value: float
    interval: Interval


def fastest(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.rate)


class Ranking:
    """`timed` is in the order of the search: plain decoding comes first, and a proposer's defaults before the rest."""

    def __init__(self, timed: Sequence[Candidate], allow_text_changes: bool) -> None:
        self._timed, self.plain = timed, timed[0]
        self.candidates = sorted(timed, key=lambda candidate: -candidate.rate)
        self.allowed = [one for one in self.candidates if allow_text_changes or not one.changes_text]
        self._noise = _machine_noise(timed)

    @property
    def simpler_rivals(self) -> list[Candidate]:
        """What the fastest has to beat beyond chance: its proposer's defaults, and the fastest that keeps the text."""
        draft = self.allowed[0].settings["draft"]
        defaults = next(one for one in self._timed if one.settings["draft"] == draft)
        return [defaults, next(one for one in self.candidates if not one.changes_text)]

    @property
    def choice(self) -> Candidate:
        best = self.allowed[0]
        return next((one for one in self.simpler_rivals if self.ratio(best, one).interval[0] <= 1), best)

    def ratio(self, candidate: Candidate, other: Candidate) -> Ratio:
        """Returns one throughput over the other. Its 95% interval covers the choice of prompts and the machine."""
        value = candidate.rate / other.rate
        if candidate is other:
            return Ratio(value, (value, value))
        of_prompts = log_ratio_half_width(_units(other), _units(candidate))
        of_machine = self._noise * math.sqrt(1 / len(candidate.timings) + 1 / len(other.timings))
        factor = math.exp(math.hypot(of_prompts, of_machine))
        return Ratio(value, (value / factor, value * factor))


def _units(candidate: Candidate) -> np.ndarray:
    """Returns a row of tokens and seconds for each prompt."""
    tokens = np.sum([[answer.token_count for answer in timing.answers] for timing in candidate.timings], axis=0)
    return np.column_stack([tokens, np.sum([timing.seconds for timing in candidate.timings], axis=0)])


def _machine_noise(timed: Sequence[Candidate]) -> float:
    """Returns the half-width of one timing's log throughput, from how far the repeated timings lie apart."""
    repeated = [candidate.timings for candidate in timed if len(candidate.timings) > 1]
    variances = [np.var([math.log(timing.rate) for timing in timings], ddof=1) for timings in repeated]
    return t_quantile(len(variances)) * math.sqrt(np.mean(variances)) if variances else 0.0
