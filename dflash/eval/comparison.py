"""Compares two runs, prompt by prompt."""

from dataclasses import dataclass, field

from dflash import checks
from dflash.errors import OptionError
from dflash.eval.answers import OTHER_PRECISION, SAME_PRECISION, cut_short, degenerated, divergence, same_text
from dflash.eval.collapse import CollapseTest, loses_over, shared_steps
from dflash.eval.intervals import Interval, change_interval, pooled
from dflash.eval.pairing import ComparisonError, pair_requests
from dflash.eval.run import RequestResult, Run

TOLERANCE = 0.02
_PARTING = "parting texts"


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
    not_applied: dict[str, str] = field(default_factory=dict)
    """The rules that these runs give no means to apply, each with the reason."""
    counted_in_waves: bool = False
    """Whether a server counted some requests only together."""
    cut_short: list[str] = field(default_factory=list)
    """The new run's requests whose answer ends far sooner than the baseline's, if that is too many for chance."""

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
        # One wave has no interval, and must not pass for that.
        beyond_chance = self.counted_in_waves if self.interval is None else self.interval[1] < 0
        certain = not self.different_texts or beyond_chance
        return self.over_tolerance and certain

    @property
    def regression(self) -> bool:
        is_unsound = self.errored or self.degenerated or self.cut_short or self.divergence
        return self.pooled_regression or bool(self.collapsed or is_unsound)


def compare(base: Run, new: Run, *, tolerance: float = TOLERANCE, across_precision: bool = False) -> Comparison:
    """Compares acceptance, or raises `ComparisonError` if the runs measure different things or one is partial.

    With `across_precision`, one target may be a quantised form of the other, so their hashes need not agree.
    """
    tolerance = checked_tolerance(tolerance)
    require_baseline(base)
    _require_complete(new, "the new run", ("abort",))
    pairs = pair_requests(base, new, checks.flag("across_precision", across_precision))
    before, after = [old for old, _ in pairs], [request for _, request in pairs]
    same_precision = not across_precision and _has_fp8_cache(base) == _has_fp8_cache(new)
    is_collapse, not_applied = CollapseTest(base, new, pairs, same_precision), _not_applied(base, new, across_precision)
    rounding = SAME_PRECISION if same_precision else OTHER_PRECISION
    fallen = [
        Fall(request.id, was, now, same_text(old, request), is_collapse(old, request))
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
        different_texts=sum(not same_text(*pair) for pair in pairs),
        fallen=sorted(fallen, key=lambda fall: (not fall.collapsed, fall.change, fall.id)),
        errored=[request.id for request in after if request.finish_reason == "error"],
        inconsistent=sum(r.token_count != 1 + sum(r.emitted) for r in before + after if r.emitted),
        degenerated=degenerated(pairs),
        cut_short=cut_short(pairs),
        divergence=None if _PARTING in not_applied else divergence(pairs, rounding),
        not_applied=not_applied,
        counted_in_waves=any(request.wave is not None for request in before + after),
    )


def counted_together(*runs: Run) -> str | None:
    """Says why the rules for single requests cannot be applied to these runs, if they cannot."""
    if count := max(sum(request.wave is not None for request in run.requests) for run in runs):
        return f"the server's counters tell only the sums of {count} requests that ran together; use --concurrency 1"
    return None


def checked_tolerance(tolerance: float) -> float:
    if checks.number("tolerance", tolerance, 0) >= 1:
        raise OptionError(f"tolerance is a share below 1, such as 0.02 for 2%, not {tolerance!r}")
    return float(tolerance)


def require_baseline(run: Run) -> None:
    _require_complete(run, "the baseline", ("abort", "error"))
    if run.is_remote and run.drafted_nothing:
        raise ComparisonError("the baseline is of a server that drafted nothing, so no run could fall below it")


def _require_complete(run: Run, label: str, unfinished: tuple[str, ...]) -> None:
    for request in run.requests:
        if request.finish_reason in unfinished:
            raise ComparisonError(f"{label} is partial: request {request.id!r:.60} ended with {request.finish_reason}")
    if not any(request.emitted for request in run.requests):
        raise ComparisonError(f"{label} is empty: it holds no {'verify step' if run.requests else 'requests'}")


def _has_fp8_cache(run: Run) -> bool:
    return run.setting("options", "kv_cache", "dtype") == "fp8"


def _not_applied(base: Run, new: Run, across_precision: bool) -> dict[str, str]:
    rules = {}
    if base.is_remote or new.is_remote:
        rules["same target"] = "a server does not show its weights, template or speculation settings"
    elif across_precision and base.setting("model", "hash") != new.setting("model", "hash"):
        rules["same target"] = "across precisions the weights differ, and only the texts can tell"
    if reason := counted_together(base, new):
        rules["request collapse"] = reason
    if new.setting("sampling", "temperature") and any(
        run.setting("server", "engine") not in (None, "dflash") for run in (base, new)
    ):
        rules[_PARTING] = "the answers are sampled, and another engine's seed does not fix them"
    return rules


def _shared_change(pairs: list[tuple[RequestResult, RequestResult]]) -> float | None:
    shared = [shared_steps(*pair) for pair in pairs]
    before = [count for emitted, _ in shared for count in emitted]
    after = [count for _, emitted in shared for count in emitted]
    if not before or not after:
        return None
    return (sum(after) / len(after)) / (sum(before) / len(before)) - 1
