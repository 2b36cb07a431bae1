"""Tests whether one request's loss of acceptance is a collapse: over a third, and more than its noise explains.

The tests work on *cost*, the steps that a token takes. `docs/gate.md` gives the reasons.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist, median

from dflash.eval.answers import Pairs, fresh_share, same_text, tokens_of_both
from dflash.eval.run import RequestResult, Run, shared_length

COLLAPSE = 1 / 3
_FALSE_ALARM_RATE = 0.001  # the chance that noise passes a test in any request of a run
_MIN_VARIANCE = 2  # of a count of steps: a few equal steps do not show that there is no noise
_TEXT_NOISE = 0.25  # how much the cost varies between two answers to one prompt, as a share of it
# With one drafter and one text, only a draft that rounding flips adds steps. These are the fewest that it cannot add.
_BEYOND_ROUNDING, _BEYOND_EXACT = 4, 2


class CollapseTest:
    def __init__(self, base: Run, new: Run, pairs: Pairs, same_precision: bool) -> None:
        baseline = base.requests
        self._decisive_steps = _decisive_steps(base, new, pairs) if same_precision else math.inf
        self._threshold = NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / len(baseline))
        self._typical_cost = median(_cost(request.emitted) for request in baseline if request.emitted)

    def __call__(self, base: RequestResult, new: RequestResult) -> bool:
        before, after = base.acceptance_length, new.acceptance_length
        if before is None or after is None or not loses_over(COLLAPSE, before, after):
            return False
        same, evened = same_text(base, new), "totals" in (base.resolution, new.resolution)
        if same and len(new.emitted) - len(base.emitted) >= self._decisive_steps:
            return True
        if self._is_significant(*shared_steps(base, new), evened):
            return True
        return not same and self._is_significant(
            base.emitted, new.emitted, evened, self._excusable_cost(base, new), _TEXT_NOISE
        )

    def _excusable_cost(self, base: RequestResult, new: RequestResult) -> float:
        """Returns the cost that another answer may have with no fault: the baseline's may be easy, or a loop."""
        before, after = tokens_of_both(base, new)
        more_repetition = max(0, fresh_share(after) - fresh_share(before))
        return max(_cost(base.emitted) / (1 - more_repetition), self._typical_cost)

    def _is_significant(
        self, base: Sequence[int], new: Sequence[int], evened: bool, cost: float | None = None, noise: float = 0
    ) -> bool:
        """Runs a one-sided z-test of whether the new cost is above `cost`, which is by default the baseline's."""
        if not base or not new:
            return False
        cost = cost or _cost(base)
        error = math.sqrt(_variance(base, evened) + _variance(new, evened) + (noise * cost) ** 2)
        return _cost(new) - cost > self._threshold * error


def _decisive_steps(base: Run, new: Run, pairs: Pairs) -> float:
    """Returns how many more steps on the same text prove a collapse. With another drafter, no number does."""
    if base.is_remote or new.is_remote:
        return _BEYOND_ROUNDING if _draft_alike(pairs) else math.inf
    drafters = [_drafter(run) for run in (base, new)]
    if drafters[0] is None or drafters[0] != drafters[1]:
        return math.inf
    dtype = base.setting("hardware", "dtype")
    # Even a deterministic tree can round differently after a preemption.
    exact = dtype == "float32" or all(
        run.setting("deterministic") and not run.setting("tree_size") for run in (base, new)
    )
    return _BEYOND_EXACT if exact and dtype == new.setting("hardware", "dtype") else _BEYOND_ROUNDING


def _draft_alike(pairs: Pairs) -> bool:
    """A server does not name its drafter. It is the same one if, on the same texts, it mostly takes as many steps."""
    equal = [
        len(base.emitted) == len(new.emitted)
        for base, new in pairs
        if base.acceptance_length and new.acceptance_length and same_text(base, new)
    ]
    return sum(equal) >= max(2, len(equal) / 2)


def _drafter(run: Run) -> tuple[object, ...] | None:
    """Identifies what drafted. Under "auto" the steps follow the machine's load too, so no two runs are alike."""
    content, lookup = run.setting("draft", "hash"), run.setting("lookup")
    if not (content or lookup) or run.setting("speculation") == "auto":
        return None
    quantization = run.setting("options", "draft_quantization")
    return content, lookup, run.setting("sampled_drafts"), None if quantization == "auto" else quantization


def shared_steps(base: RequestResult, new: RequestResult) -> tuple[list[int], list[int]]:
    """Returns each request's steps that lie wholly inside the text that the two have in common."""
    if base.wave is not None or new.wave is not None:
        return [], []
    if same_text(base, new):
        return base.emitted, new.emitted
    if not (base.has_token_steps and new.has_token_steps):
        return [], []
    room = shared_length(base.token_ids, new.token_ids) - 1  # prefill made the first token
    return _within(base.emitted, room), _within(new.emitted, room)


def _within(emitted: list[int], tokens: int) -> list[int]:
    return emitted[: bisect_right(list(accumulate(emitted)), tokens)]


def loses_over(share: float, before: float, after: float) -> bool:
    return 1 - after / before > share + 1e-12  # a loss of exactly the share must not count by rounding


def _cost(emitted: Sequence[int]) -> float:
    return len(emitted) / sum(emitted)


def _variance(emitted: Sequence[int], evened: bool) -> float:
    """Estimates the cost's variance, taking the steps as independent, and as geometric if only totals are known."""
    cost = _cost(emitted)
    squares = len(emitted) * (1 - cost) if evened else sum((count * cost - 1) ** 2 for count in emitted)
    return (squares + _MIN_VARIANCE) / sum(emitted) ** 2
