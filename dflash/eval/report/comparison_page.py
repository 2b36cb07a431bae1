"""Fills the template of the page that sets two runs side by side."""

from dflash.eval.answers import same_text
from dflash.eval.comparison import TOLERANCE, Comparison, compare
from dflash.eval.pairing import pair_requests
from dflash.eval.report import plots
from dflash.eval.report.contrast import Contrast
from dflash.eval.report.page import OPEN_ANSWERS, fill
from dflash.eval.run import RequestResult, Run, flat_settings, shared_length
from dflash.eval.text import describe_result

MAX_ANSWERS = 500


def render_comparison(base: Run, new: Run, *, tolerance: float = TOLERANCE, across_precision: bool = False) -> str:
    """Returns an HTML page of what `compare` finds: which requests fell, and where in their text."""
    comparison = compare(base, new, tolerance=tolerance, across_precision=across_precision)
    contrasts = _contrasts(comparison, pair_requests(base, new, across_precision))
    before, after = (dict(flat_settings(run.settings)) for run in (base, new))
    return fill(
        "comparison.html",
        comparison=comparison,
        result=describe_result(comparison),
        name=after.get("model.name", "an unrecorded target"),
        changed=[(key, before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)],
        contrasts=contrasts[:MAX_ANSWERS],
        left_out=max(len(contrasts) - MAX_ANSWERS, 0),
        plots=plots,
        open_answers=OPEN_ANSWERS,
    )


def _contrasts(comparison: Comparison, pairs: list[tuple[RequestResult, RequestResult]]) -> list[Contrast]:
    """Lists the requests to show, the gravest first."""
    notes = dict.fromkeys(comparison.errored, "error")
    for name in comparison.degenerated:
        notes.setdefault(name, "degenerated")
    for name in comparison.cut_short:
        notes.setdefault(name, "cut short")
    for fall in comparison.fallen:
        notes.setdefault(fall.id, "collapsed" if fall.collapsed else "fell")
    if comparison.divergence:
        parted = [(shared_length(old.text, new.text), new.id) for old, new in pairs if not same_text(old, new)]
        for _, name in sorted(parted):
            notes.setdefault(name, "another text")
    by_id = {new.id: (old, new) for old, new in pairs}
    return [Contrast(*by_id[name], note) for name, note in notes.items()]
