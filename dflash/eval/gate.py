"""The CI gate checks floors on acceptance, compares with a baseline, and fails if any request went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from dflash import checks
from dflash.eval.answers import is_one_token, tokens_of
from dflash.eval.comparison import TOLERANCE, Comparison, checked_tolerance, compare, counted_together, require_baseline
from dflash.eval.intervals import pooled
from dflash.eval.run import RequestResult, Run
from dflash.eval.text import describe_change, describe_result, figure, listed


@dataclass(frozen=True)
class Outcome:
    """The result of one of the gate's rules."""

    name: str
    passed: bool
    message: str
    applied: bool = True
    """False if the run gives no means to apply the rule. It then counts as passed, and `message` says why."""

    @property
    def label(self) -> str:
        return "FAIL" if not self.passed else "pass" if self.applied else "skip"


@dataclass(frozen=True)
class Verdict:
    outcomes: list[Outcome]
    comparison: Comparison | None = None

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.outcomes)

    def __bool__(self) -> bool:
        """Is true only if the gate passed, so that `assert check(...)` can fail."""
        return self.passed

    def __str__(self) -> str:
        lines = [f"{o.label}  {o.name}: {o.message}" for o in self.outcomes]
        result = f"the gate {'passed' if self.passed else 'failed'}"
        if skipped := [outcome.name for outcome in self.outcomes if not outcome.applied]:
            result += f"; it could not apply: {', '.join(skipped)}"
        return "\n".join([*lines, result])


def check(
    run: Run,
    *,
    min_acceptance: float | None = None,
    min_request_acceptance: float | None = None,
    baseline: Run | None = None,
    tolerance: float = TOLERANCE,
    across_precision: bool = False,
) -> Verdict:
    """Applies the gate's rules. A floor that is not given is off, and an empty or partial run always fails."""
    require_rules(min_acceptance, min_request_acceptance, baseline, tolerance, across_precision)
    requests, acceptance = run.requests, pooled(run.requests)
    complete = _complete(requests)
    outcomes = [complete, _finite_drafts(run)]
    if run.is_remote:
        outcomes.append(_speculation(run))
    if min_acceptance is not None:
        passed = acceptance is not None and acceptance >= min_acceptance
        outcomes.append(Outcome("acceptance", passed, f"{figure(acceptance, 3)}; the floor is {min_acceptance:g}"))
    if min_request_acceptance is not None:
        outcomes.append(_request_floor(run, min_request_acceptance))
    if baseline is None:
        return Verdict([*outcomes, _answers(requests)])
    if not complete.passed:
        return Verdict([*outcomes, Outcome("baseline", False, "not compared, since the run is not complete")])
    comparison = compare(baseline, run, tolerance=tolerance, across_precision=across_precision)
    texts = f"{comparison.different_texts} of {comparison.requests} texts differ"
    message = f"{describe_change(comparison)}; {texts}; {describe_result(comparison)}"
    skipped = [_skipped(name, reason) for name, reason in comparison.not_applied.items()]
    return Verdict([*outcomes, Outcome("baseline", not comparison.regression, message), *skipped], comparison)


def require_rules(
    min_acceptance: float | None = None,
    min_request_acceptance: float | None = None,
    baseline: Run | None = None,
    tolerance: float = TOLERANCE,
    across_precision: bool = False,
) -> None:
    """Refuses bad arguments of `check`. Call it before the time for a run is spent."""
    for name, floor in (("min_acceptance", min_acceptance), ("min_request_acceptance", min_request_acceptance)):
        if floor is not None:
            checks.number(name, floor, 0)
    checked_tolerance(tolerance)
    checks.flag("across_precision", across_precision)
    if baseline is not None:
        require_baseline(baseline)


def _complete(requests: Sequence[RequestResult]) -> Outcome:
    unfinished = [f"{r.id} ({r.finish_reason})" for r in requests if r.finish_reason not in ("stop", "length")]
    if not unfinished and not any(request.emitted for request in requests):
        return Outcome("complete", False, "no verify step ran, so nothing was measured")
    return _none_of("complete", unfinished, "unfinished", f"{len(requests)} requests ended with no error")


def _finite_drafts(run: Run) -> Outcome:
    if run.is_remote:
        return _skipped("finite drafts", "a server's reply does not tell of NaN in the drafter")
    broken = [request.id for request in run.requests if request.nonfinite_drafts]
    return _none_of("finite drafts", broken, "NaN or infinity in the drafter's logits", "all finite")


def _speculation(run: Run) -> Outcome:
    if run.drafted_nothing:
        return Outcome("speculation", False, "the server reported no drafts: it does not speculate, or does not say so")
    return Outcome("speculation", True, "the server verified drafts")


def _answers(requests: Sequence[RequestResult]) -> Outcome:
    """Judges the answers with no baseline. A prompt may ask for repetition, so it takes most of them to fail."""
    stuck = [request.id for request in requests if is_one_token(tokens_of(request))]
    message = f"{len(stuck)} of {len(requests)} are one repeated token"
    if stuck:
        message += f": {listed(stuck)}"
    return Outcome("answers", 2 * len(stuck) <= len(requests), f"{message}; no baseline to compare the texts with")


def _request_floor(run: Run, floor: float) -> Outcome:
    """Checks each request against the floor. An answer of one token took no step, and is left out."""
    figures = sorted((length, request.id) for request in run.requests if (length := request.acceptance_length))
    below = [f"{name} ({length:.3f})" for length, name in figures if length < floor]
    if not below and (reason := counted_together(run)):
        return _skipped("request acceptance", reason)
    lowest = f"the lowest is {figure(figures[0][0] if figures else None, 3)}; the floor is {floor:g}"
    return _none_of("request acceptance", below, f"under the floor of {floor:g}", lowest)


def _skipped(name: str, reason: str) -> Outcome:
    return Outcome(name, True, f"not applied: {reason}", applied=False)


def _none_of(name: str, offenders: list[str], fault: str, otherwise: str) -> Outcome:
    return Outcome(name, not offenders, f"{fault}: {listed(offenders)}" if offenders else otherwise)
