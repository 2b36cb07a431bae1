"""Compares two runs, prompt by prompt."""

from dataclasses import dataclass, field

from dflash import checks
from dflash.errors import OptionError
from dflash.eval.answers import OTHER_PRECISION, SAME_PRECISION, degenerated, divergence
from dflash.eval.collapse import CollapseTest, loses_over, shared_steps
from dflash.eval.intervals import Interval, change_interval, pooled
from dflash.eval.pairing import ComparisonError, pair_requests
from dflash.eval.run import RequestResult, Run

TOLERANCE = 0.02


@dataclass(frozen=True)
class Fall:
    """A request that lost more than the tolerance."""

    id: str
    base: float
    new: float
    same_text: bool
    collapsed: bool

    @property
    def change(self) -> float:
        return self.new / self.base - 1


@dataclass(frozen=True)
class Comparison:
    base: float
    new: float
    """`base` and `new` are the runs' pooled acceptance lengths."""
    interval: Interval | None
    """The 95% confidence interval of `change`, paired by prompt. It is None for a single request."""
    shared_change: float | None
    """The change on the text that the runs have in common, where the luck of the text has no part."""
    tolerance: float
    requests: int
    different_texts: int
    fallen: list[Fall]
    """The requests that lost acceptance: collapses first, then by the size of the loss."""
    errored: list[str]
    """The new run's requests that ended with an error."""
    inconsistent: int
    """How many requests' `emitted` does not add up to their tokens, as after an edit. They count as given."""
    degenerated: list[str] = field(default_factory=list)
    """The new run's requests whose answer is one repeated token or a loop, where the baseline's is not."""
    divergence: str | None = None
    """How soon the texts part from the baseline's, if that is far beyond rounding."""

    @property
    def change(self) -> float:
        """The relative change of the pooled acceptance length: -0.05 is a loss of 5%."""
        return self.new / self.base - 1

    @property
    def collapsed(self) -> list[Fall]:
        return [fall for fall in self.fallen if fall.collapsed]

    @property
    def over_tolerance(self) -> bool:
        return loses_over(self.tolerance, self.base, self.new)

    @property
    def pooled_regression(self) -> bool:
        certain = not self.different_texts or (self.interval is not None and self.interval[1] < 0)
        return self.over_tolerance and certain

    @property
    def regression(self) -> bool:
        return self.pooled_regression or bool(self.collapsed or self.errored or self.degenerated or self.divergence)


def compare(base: Run, new: Run, *, tolerance: float = TOLERANCE) -> Comparison:
    """Compares acceptance, or raises `ComparisonError` if the runs measure different things or one is partial."""
    tolerance = checked_tolerance(tolerance)
    require_baseline(base)
    _require_complete(new, "the new run", ("abort",))
    pairs = pair_requests(base, new)
    before, after = [old for old, _ in pairs], [request for _, request in pairs]
    is_collapse = CollapseTest(base, new)
    fallen = [
        Fall(request.id, was, now, old.token_ids == request.token_ids, is_collapse(old, request))
        for old, request in pairs
        if (was := old.acceptance_length) and (now := request.acceptance_length) and now < was
    ]
    fallen = [fall for fall in fallen if fall.collapsed or loses_over(tolerance, fall.base, fall.new)]
    return Comparison(
        base=pooled(before) or 0,
        new=pooled(after) or 0,
        interval=change_interval(before, after),
        shared_change=_shared_change(pairs),
        tolerance=tolerance,
        requests=len(pairs),
        different_texts=sum(old.token_ids != request.token_ids for old, request in pairs),
        fallen=sorted(fallen, key=lambda fall: (not fall.collapsed, fall.change, fall.id)),
        errored=[request.id for request in after if request.finish_reason == "error"],
        inconsistent=sum(len(r.token_ids) != 1 + sum(r.emitted) for r in before + after if r.emitted),
        degenerated=degenerated(pairs),
        divergence=divergence(pairs, SAME_PRECISION if _precision(base) == _precision(new) else OTHER_PRECISION),
    )


def checked_tolerance(tolerance: float) -> float:
    if checks.number("tolerance", tolerance, 0) >= 1:
        raise OptionError(f"tolerance is a share below 1, such as 0.02 for 2%, not {tolerance!r}")
    return float(tolerance)


def require_baseline(run: Run) -> None:
    _require_complete(run, "the baseline", ("abort", "error"))


def _require_complete(run: Run, label: str, unfinished: tuple[str, ...]) -> None:
    for request in run.requests:
        if request.finish_reason in unfinished:
            raise ComparisonError(f"{label} is partial: request {request.id!r:.60} ended with {request.finish_reason}")
    if not any(request.emitted for request in run.requests):
        raise ComparisonError(f"{label} is empty: it holds no {'verify step' if run.requests else 'requests'}")


def _precision(run: Run) -> tuple[object, ...]:
    """Returns what rounds the target's numbers to fewer than 16 bits."""
    return run.setting("options", "quantization"), run.setting("options", "kv_cache", "dtype") == "fp8"


def _shared_change(pairs: list[tuple[RequestResult, RequestResult]]) -> float | None:
    shared = [shared_steps(*pair) for pair in pairs]
    before = [count for emitted, _ in shared for count in emitted]
    after = [count for _, emitted in shared for count in emitted]
    if not before or not after:
        return None
    return (sum(after) / len(after)) / (sum(before) / len(before)) - 1
