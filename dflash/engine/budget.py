"""Chooses each step's shape, for the most tokens a second. It holds no tensors.

The shapes are the rungs of a ladder. A rung's cost is timed on the device, for each batch bucket. Its gain comes from
recent steps: the first rows of a tree or a chain are a smaller one, so a step also tells what each lower rung would
have emitted.
"""

from collections.abc import Sequence

import numpy as np

from dflash.engine.shapes import Shape

_MEMORY = 0.97  # what is left of an observation's weight after one step
_PRIOR_WEIGHT = 2.0  # in requests times steps
_FIRST_DRAFT = 0.7  # how often it is taken to be right, before any step
_GROWTH = (1.3, 0.75, 0.7)  # a rung's extra tokens over those of the rung below, until they are seen
_PROBE_SHARE = 0.006  # of the time that may be lost to trying one other rung
_LEAST_LOSS = 0.1  # of a step, which is what a probe is charged at least
_UNTIMED_DOUBT = 1.05
_DRAFTER_SHARE = 0.2  # of the target's work on the same rows
_MOST_TREE_ROWS = 2048  # in a batch; it bounds a step's memory


class Budget:
    def __init__(self, shapes: Sequence[Shape], block_size: int, on_gpu: bool) -> None:
        self.shapes, self._block_size = shapes, block_size
        self._free_rows = 350 if on_gpu else 16  # these cost as much as reading the weights
        self._setup_seconds = 0.25 if on_gpu else 0.0  # capturing a graph
        self._seconds: dict[int, dict[int, float]] = {}  # by bucket and rung
        self._clock = 0.0
        self._last_run = [0.0] * len(shapes)
        # The tokens that each rung adds to the one below, summed over recent steps, and those steps' weight.
        self._extra, self._weight = np.zeros(len(shapes)), np.zeros(len(shapes))
        self._extra[1:2], self._weight[1:2] = _FIRST_DRAFT * _PRIOR_WEIGHT, _PRIOR_WEIGHT

    def choose(self, bucket: int) -> Shape:
        timed = self._seconds.get(bucket, {})
        costs, rates = self._rates(bucket)
        rung = best = rates.index(max(rates))
        # Only a step that drafts can tell that drafting pays again, and only a step that runs renews its cost.
        above = min((other for other in timed if other > best), default=best + 1)
        for other in (above, best + 1, best - 1):
            if timed and 0 <= other < len(rates):
                loss = costs[other] * max(1 - rates[other] / rates[best], _LEAST_LOSS)
                loss += self._setup_seconds * (other not in timed and (best > 0 or above in timed))
                if (self._clock - self._last_run[other]) * _PROBE_SHARE >= loss:
                    rung = other
                    break
        if timed and 0 not in timed:  # the yardstick for all others
            rung = 0
        self._last_run[rung] = self._clock
        return self.shapes[rung]

    def likely(self, bucket: int) -> list[Shape]:
        """The shapes that are worth preparing: the lowest, and those near the best."""
        rates = self._rates(bucket)[1]
        return [self.shapes[rung] for rung, rate in enumerate(rates) if not rung or rate > 0.85 * max(rates)]

    def time(self, bucket: int, shape: Shape, seconds: float) -> None:
        """A step can be held up but never hurried, so a slow one counts for less than a quick one."""
        timed, rung = self._seconds.setdefault(bucket, {}), self.shapes.index(shape)
        old = timed.get(rung, seconds)
        timed[rung] = old + (seconds - old) / 2 if seconds < old else old + min(seconds - old, old / 2) / 4
        self._clock += seconds

    def observe(self, shape: Shape, counts: np.ndarray, paths: np.ndarray) -> None:
        """Each request emitted `counts` tokens, from the first rows of its entry in `paths`."""
        self._extra *= _MEMORY
        self._weight *= _MEMORY
        if rung := self.shapes.index(shape):
            rows = paths[np.arange(paths.shape[1]) < counts[:, None]]
            self._extra[: rung + 1] += np.diff([0, *((rows < lower.rows).sum() for lower in self.shapes[: rung + 1])])
            self._weight[: rung + 1] += len(counts)

    def _rates(self, bucket: int) -> tuple[list[float], list[float]]:
        """For the rungs that this bucket may use: the seconds of a step, and a request's tokens a second."""
        timed = self._seconds.get(bucket, {})
        work = [self._work(bucket, s) for s in self.shapes if not s.tree or s.rows * bucket <= _MOST_TREE_ROWS]
        costs, rates, gain, extra = [], [], 1.0, 0.0
        for rung, (seen, weight) in enumerate(zip(self._extra.tolist(), self._weight.tolist(), strict=True)):
            if rung == len(work):
                break
            if rung == 1:
                extra = seen / weight
            elif rung:
                guess = extra * _GROWTH[min(rung - 2, len(_GROWTH) - 1)]
                extra = (seen + _PRIOR_WEIGHT * guess) / (weight + _PRIOR_WEIGHT)
            gain += extra
            costs.append(timed.get(rung) or _estimate(timed, work, rung))
            rates.append(gain / costs[-1])
        return costs, rates

    def _work(self, bucket: int, shape: Shape) -> float:
        """A rough cost, in no unit, for rungs that were not timed yet."""
        drafting = _DRAFTER_SHARE * (self._free_rows + bucket * self._block_size) * (shape.rows > 1)
        return self._free_rows + bucket * shape.rows + drafting


def _estimate(timed: dict[int, float], work: list[float], rung: int) -> float:
    """Along the line through the two nearest rungs that were timed."""
    if not timed:
        return work[rung]
    near, *others = sorted(timed, key=lambda other: abs(other - rung))
    slope = timed[near] / work[near]
    if others:
        slope = max(0.0, (timed[near] - timed[others[0]]) / (work[near] - work[others[0]]))
    return max(timed[near] + slope * (work[rung] - work[near]), timed.get(0, timed[near] / 4)) * _UNTIMED_DOUBT
