"""The speculation policy, which chooses each step's shape. It holds no tensors."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from dflash.speculation.shapes import StepShape, shapes_at


class SpeculationPolicy(Protocol):
    """A `bucket` is the size of a step's batch, with its padding."""

    def choose(self, bucket: int) -> StepShape: ...

    def likely(self, bucket: int) -> list[StepShape]:
        """Lists the shapes whose graphs are worth capturing ahead of time."""

    def record_time(self, bucket: int, shape: StepShape, seconds: float) -> None:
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
_LEAST_LOSS = 0.1  # of a step, which is what a probe is charged at least
_UNTIMED_PENALTY = 1.05
_DRAFTER_SHARE = 0.2  # of the target's work on the same rows


class AdaptivePolicy:
    """Chooses the tree size that gives the most tokens a second. A `size` here is an index into `shapes`.

    A size's cost is timed on the device, for each batch bucket. Its gain comes from recent steps: the first rows of a
    tree or a chain are a smaller one, so a step also tells what each smaller size would have emitted.
    """

    def __init__(self, shapes: tuple[StepShape, ...], draft_rows: int, on_gpu: bool) -> None:
        self.shapes, self._draft_rows = shapes, draft_rows
        self._free_rows = 350 if on_gpu else 16  # these cost as much as reading the weights
        self._capture_seconds = 0.25 if on_gpu else 0.0
        self.seconds: dict[int, dict[int, float]] = {}  # by bucket and size
        self._clock = 0.0
        self._last_run = [0.0] * len(shapes)
        # The tokens that each size adds to the one below, summed over recent steps, and those steps' weight.
        self._extra, self._weight = np.zeros(len(shapes)), np.zeros(len(shapes))
        self._extra[1:2], self._weight[1:2] = _FIRST_DRAFT * _PRIOR_WEIGHT, _PRIOR_WEIGHT

    def choose(self, bucket: int) -> StepShape:
        timed = self.seconds.get(bucket, {})
        costs, rates = self._costs_and_rates(bucket)
        size = rates.index(max(rates))
        if timed:
            # Plain decoding is the baseline for all other sizes, so it is timed first.
            size = self._probe_or_keep(size, timed, costs, rates) if 0 in timed else 0
        self._last_run[size] = self._clock
        return self.shapes[size]

    def _probe_or_keep(self, best: int, timed: dict[int, float], costs: list[float], rates: list[float]) -> int:
        """Only a step that drafts can tell that drafting pays again, and only a step that runs renews its cost."""
        above = min((other for other in timed if other > best), default=best + 1)
        for other in (above, best + 1, best - 1):
            if 0 <= other < len(rates):
                loss = costs[other] * max(1 - rates[other] / rates[best], _LEAST_LOSS)
                if other not in timed and (best > 0 or above in timed):
                    loss += self._capture_seconds
                if (self._clock - self._last_run[other]) * _PROBE_SHARE >= loss:
                    return other
        return best

    def likely(self, bucket: int) -> list[StepShape]:
        _, rates = self._costs_and_rates(bucket)
        return [self.shapes[size] for size, rate in enumerate(rates) if size == 0 or rate > 0.85 * max(rates)]

    def record_time(self, bucket: int, shape: StepShape, seconds: float) -> None:
        """The moving average is asymmetric, because noise only adds time."""
        timed, size = self.seconds.setdefault(bucket, {}), self.shapes.index(shape)
        old = timed.get(size, seconds)
        timed[size] = old + (seconds - old) / 2 if seconds < old else old + min(seconds - old, old / 2) / 4
        self._clock += seconds

    def record_acceptance(self, shape: StepShape, counts: np.ndarray, paths: np.ndarray) -> None:
        self._extra *= _DECAY
        self._weight *= _DECAY
        if size := self.shapes.index(shape):
            accepted_rows = paths[np.arange(paths.shape[1]) < counts[:, None]]
            emitted = [(accepted_rows < smaller.rows).sum() for smaller in self.shapes[: size + 1]]
            self._extra[: size + 1] += np.diff([0, *emitted])
            self._weight[: size + 1] += len(counts)

    def _costs_and_rates(self, bucket: int) -> tuple[list[float], list[float]]:
        """Returns, for each size that this bucket may use, the seconds of a step and a request's tokens a second."""
        timed = self.seconds.get(bucket, {})
        work = [self._work(bucket, shape) for shape in shapes_at(bucket, self.shapes)]
        seen, weights = self._extra.tolist(), self._weight.tolist()
        costs, rates, tokens, extra = [], [], 1.0, 0.0
        for size in range(len(work)):
            if size == 1:
                extra = seen[size] / max(weights[size], 1e-300)
            elif size > 1:
                guess = extra * _GROWTH[min(size - 2, len(_GROWTH) - 1)]
                extra = (seen[size] + _PRIOR_WEIGHT * guess) / (weights[size] + _PRIOR_WEIGHT)
            tokens += extra
            costs.append(timed.get(size) or _interpolate(timed, work, size))
            rates.append(tokens / costs[-1])
        return costs, rates

    def _work(self, bucket: int, shape: StepShape) -> float:
        """Gives a rough cost, in no unit, for sizes that were not timed yet."""
        work = float(self._free_rows + bucket * shape.rows)
        if shape.rows > 1:
            work += _DRAFTER_SHARE * (self._free_rows + bucket * self._draft_rows)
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
