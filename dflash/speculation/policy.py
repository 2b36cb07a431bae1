"""The speculation policy, which chooses each step's shape. It holds no tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from dflash.request import SamplingNeeds
from dflash.speculation.shapes import StepShape, shapes_at

_SHORT_CONTEXT = 1024  # tokens


class Load(NamedTuple):
    """What decides a step's time, apart from its shape."""

    bucket: int  # the size of the batch, with its padding
    context_class: int  # 0 for short contexts, and one more for each doubling
    needs: SamplingNeeds

    @classmethod
    def of(cls, bucket: int, context_tokens: int, needs: SamplingNeeds) -> "Load":
        """`context_tokens` is the sum over the batch's requests."""
        return cls(bucket, (context_tokens // (bucket * _SHORT_CONTEXT)).bit_length(), needs)

    def distance(self, other: "Load") -> tuple[int, int]:
        """Sampling counts before context, because it changes more how the shapes compare."""
        other_needs = sum(mine != theirs for mine, theirs in zip(self.needs, other.needs, strict=True))
        return other_needs, abs(self.context_class - other.context_class)


class SpeculationPolicy(Protocol):
    def choose(self, load: Load) -> StepShape: ...

    def likely(self, load: Load) -> list[StepShape]:
        """Lists the shapes whose graphs are worth capturing ahead of time."""

    def record_time(self, load: Load, shape: StepShape, seconds: float) -> None:
        """Learns how long a step took on the device. Steps are timed only where there are several shapes."""

    def record_acceptance(self, shape: StepShape, counts: np.ndarray, paths: np.ndarray) -> None:
        """Learns that each request emitted `counts` tokens, from the first rows of its entry in `paths`."""


PolicyFactory = Callable[[tuple[StepShape, ...]], SpeculationPolicy]
"""Makes a policy from the shapes that it may choose among, smallest first."""

_DECAY = 0.97  # what is left of an observation's weight after one step
_PRIOR_WEIGHT = 2.0  # in requests times steps
_FIRST_DRAFT = 0.7  # how often it is taken to be right, before any step
_GROWTH = (1.3, 0.75, 0.7)  # a size's extra tokens over those of the size below, until they are seen
_PROBE_SHARE = 0.006  # of the time that may be lost to trying one other size
_MOST_BACKOFF = 4  # while speculation stays off, probes get up to this many times rarer
_LEAST_LOSS = 0.1  # of a step, which is what a probe is charged at least
_UNTIMED_PENALTY = 1.05
_DRAFTER_SHARE = 0.2  # of the target's work on the same rows
_HOPE = 4  # so many times more rows may be free than is guessed, with long contexts or with a small model


@dataclass
class _Probes:
    """Counts the device's seconds under one kind of load, of which probes may take a share."""

    last_run: list[float]  # by size
    clock: float = 0.0
    last_paid: float = 0.0  # when a size that drafts was last the best


@dataclass
class _Timings:
    """A step's seconds under one load, by size."""

    probes: _Probes  # shared by the loads that differ only in their bucket
    captured: set[int]  # the sizes that have a graph; shared by the loads that differ only in their context
    seconds: dict[int, float] = field(default_factory=dict)  # measured, or borrowed from another load
    measured: set[int] = field(default_factory=set)
    lenders_costs: list[float] = field(default_factory=list)  # of every size under that other load

    def record(self, size: int, seconds: float) -> None:
        """The moving average is asymmetric, because noise only adds time.

        Each borrowed timing is scaled as the nearest measured one was. Left as they were, all of them would look cheap
        under a heavier load, and be tried one after another.
        """
        old = self.seconds[size] if size in self.measured else seconds
        self.seconds[size] = old + (seconds - old) / 2 if seconds < old else old + min(seconds - old, old / 2) / 4
        self.measured.add(size)
        self.captured.add(size)
        self.probes.clock += seconds
        for borrowed in self.seconds.keys() - self.measured:
            near = min(self.measured, key=lambda other: abs(other - borrowed))
            self.seconds[borrowed] = self.lenders_costs[borrowed] * self.seconds[near] / self.lenders_costs[near]


class AdaptivePolicy:
    """Chooses the tree size that gives the most tokens a second. A `size` here is an index into `shapes`.

    A size's cost is timed on the device, for each load; a new load starts from the timings of the nearest known one.
    A size's gain comes from recent steps: the first rows of a tree or a chain are a smaller one, so a step also tells
    what each smaller size would have emitted.
    """

    def __init__(self, shapes: tuple[StepShape, ...], draft_rows: int, on_gpu: bool) -> None:
        self.shapes, self._draft_rows = shapes, draft_rows
        self._free_rows = 350 if on_gpu else 16  # these cost as much as reading the weights
        self._capture_seconds = 0.25 if on_gpu else 0.0
        self.timings: dict[Load, _Timings] = {}
        self._probes: dict[tuple[int, SamplingNeeds], _Probes] = defaultdict(lambda: _Probes([0.0] * len(shapes)))
        self._captured: dict[tuple[int, SamplingNeeds], set[int]] = defaultdict(set)
        # The tokens that each size adds to the one below, summed over recent steps, and those steps' weight.
        self._extra, self._weight = np.zeros(len(shapes)), np.zeros(len(shapes))
        self._extra[1:2], self._weight[1:2] = _FIRST_DRAFT * _PRIOR_WEIGHT, _PRIOR_WEIGHT

    def choose(self, load: Load) -> StepShape:
        timings = self._timings_of(load)
        costs, rates = self._costs_and_rates(load.bucket, timings)
        size = rates.index(max(rates))
        if timings.seconds:
            # Plain decoding is the baseline for all other sizes, so it is timed first.
            size = self._probe_or_keep(size, timings, costs, rates) if 0 in timings.seconds else 0
            if timings.seconds.keys() == {0}:
                size = size or self._worth_a_try(load.bucket)
        timings.probes.last_run[size] = timings.probes.clock
        return self.shapes[size]

    def _probe_or_keep(self, best: int, timings: _Timings, costs: list[float], rates: list[float]) -> int:
        """Only a step that drafts can tell that drafting pays again, and only a step that runs renews its cost."""
        captured, probes = timings.captured, timings.probes
        above = min((other for other in captured if other > best), default=best + 1)
        if best:
            probes.last_paid = probes.clock
        # While speculation is off, one size is enough: any step that drafts tells how often the first draft is right.
        for other in (above, best + 1, best - 1) if best else (above,):
            if 0 <= other < len(rates):
                wait = costs[other] * max(1 - rates[other] / rates[best], _LEAST_LOSS) / _PROBE_SHARE
                wait = min(max(wait, (probes.clock - probes.last_paid) / _MOST_BACKOFF), wait * _MOST_BACKOFF)
                if other not in captured:
                    wait += self._capture_seconds / _PROBE_SHARE
                if probes.clock - probes.last_run[other] >= wait:
                    return other
        return best

    def likely(self, load: Load) -> list[StepShape]:
        _, rates = self._costs_and_rates(load.bucket, self._timings_of(load))
        sizes = [size for size, rate in enumerate(rates) if size and rate > 0.85 * max(rates)]
        return [self.shapes[size] for size in sorted({0, *(sizes or [self._worth_a_try(load.bucket)])})]

    def _worth_a_try(self, bucket: int) -> int:
        """Returns the size that would be best if rows were cheap. Until one is timed, a guess must not rule all out."""
        shapes = shapes_at(bucket, self.shapes)
        work = [self._work(bucket, shape, _HOPE) for shape in shapes]
        rates = [tokens / own for tokens, own in zip(self._tokens(len(shapes)), work, strict=True)]
        return rates.index(max(rates))

    def record_time(self, load: Load, shape: StepShape, seconds: float) -> None:
        self._timings_of(load).record(self.shapes.index(shape), seconds)

    def _timings_of(self, load: Load) -> _Timings:
        if timings := self.timings.get(load):
            return timings
        timings = _Timings(self._probes[load.context_class, load.needs], self._captured[load.bucket, load.needs])
        if known := [other for other, own in self.timings.items() if other.bucket == load.bucket and own.measured]:
            lender = self.timings[min(known, key=load.distance)]
            timings.seconds = dict(lender.seconds)
            guesses, _ = self._costs_and_rates(load.bucket, lender)
            timings.lenders_costs = [lender.seconds.get(size, guess) for size, guess in enumerate(guesses)]
        self.timings[load] = timings
        return timings

    def record_acceptance(self, shape: StepShape, counts: np.ndarray, paths: np.ndarray) -> None:
        self._extra *= _DECAY
        self._weight *= _DECAY
        if size := self.shapes.index(shape):
            accepted_rows = paths[np.arange(paths.shape[1]) < counts[:, None]]
            emitted = [(accepted_rows < smaller.rows).sum() for smaller in self.shapes[: size + 1]]
            self._extra[: size + 1] += np.diff([0, *emitted])
            self._weight[: size + 1] += len(counts)

    def _costs_and_rates(self, bucket: int, timings: _Timings) -> tuple[list[float], list[float]]:
        """Returns, for each size that this bucket may use, the seconds of a step and a request's tokens a second."""
        timed, captured = timings.seconds, timings.captured
        work = [self._work(bucket, shape) for shape in shapes_at(bucket, self.shapes)]
        costs, rates = [], []
        for size, tokens in enumerate(self._tokens(len(work))):
            cost = timed.get(size) or _interpolate(timed, work, size)
            if size in timed and size not in captured:  # borrowed, and not worth a capture for a small gain
                cost *= _UNTIMED_PENALTY
            costs.append(cost)
            rates.append(tokens / cost)
        return costs, rates

    def _tokens(self, sizes: int) -> Iterator[float]:
        """Yields what a step is expected to give a request, for each of the first sizes."""
        seen, weights = self._extra.tolist(), self._weight.tolist()
        tokens, extra = 1.0, 0.0
        for size in range(sizes):
            if size == 1:
                extra = seen[size] / max(weights[size], 1e-300)
            elif size > 1:
                guess = extra * _GROWTH[min(size - 2, len(_GROWTH) - 1)]
                extra = (seen[size] + _PRIOR_WEIGHT * guess) / (weights[size] + _PRIOR_WEIGHT)
            tokens += extra
            yield tokens

    def _work(self, bucket: int, shape: StepShape, hope: int = 1) -> float:
        """Gives a rough cost, in no unit, for sizes that were not timed yet."""
        work = float(hope * self._free_rows + bucket * shape.rows)
        if shape.rows > 1 and self._draft_rows:
            work += _DRAFTER_SHARE * (hope * self._free_rows + bucket * self._draft_rows)
        return work


def _interpolate(timed: dict[int, float], work: list[float], size: int) -> float:
    """Estimates a size's seconds along the line through the two nearest sizes that were timed."""
    if not timed:
        return work[size]
    near, *others = sorted(timed, key=lambda other: abs(other - size))
    slope = timed[near] / work[near]
    if others:
        slope = max(0.0, (timed[near] - timed[others[0]]) / (work[near] - work[others[0]]))
    return max(timed[near] + slope * (work[size] - work[near]), timed.get(0, timed[near] / 4)) * _UNTIMED_PENALTY
