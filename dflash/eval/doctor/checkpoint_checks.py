"""Whether the drafter fits its target."""

from dflash.config import EngineOptions, means_mtp
from dflash.errors import CheckpointError
from dflash.eval.doctor.evidence import Evidence
from dflash.eval.doctor.findings import Finding, lead
from dflash.eval.run import RequestResult
from dflash.eval.text import listed, printable
from dflash.models.loading.source import Source, UnavailableError
from dflash.models.loading.target_source import open_target

FLOOR = 1.15  # a drafter that guesses nothing but common tokens stays under this acceptance length
LIFTED = 1.3  # and the chance of a short experiment does not lift it to this one


def refusal_finding(options: EngineOptions, error: CheckpointError) -> Finding:
    """Raises if a name leads to no checkpoint at all: that is bad input, and says nothing about a fit."""
    if isinstance(error, UnavailableError):
        raise error
    sources = [open_target(options.model, options.revision, options.adapter)]
    if options.draft not in (None, "auto") and not means_mtp(options.draft):
        sources.append(Source(str(options.draft), "drafter", options.draft_revision))
    if not all(source.has("config.json") for source in sources):
        raise error
    advice = "Use the drafter that was trained for this target, and download or export again whatever is damaged."
    return Finding("load", printable(str(error)), "checkpoint", advice)


def finite_finding(broken: list[RequestResult], evidence: Evidence) -> Finding:
    """`broken` are the requests that met NaN or infinity live. The checkpoint's fault shows without a cache too."""
    if not broken and not evidence.nonfinite:
        return Finding("finite", "no NaN or infinity in the logits")
    where = f" in {listed([request.id for request in broken])}" if broken else ""
    if not evidence.nonfinite:
        return Finding("finite", f"NaN or infinity{where}, but not without a cache", "engine")
    role = "target" if "target" in evidence.nonfinite else "drafter"
    weights = getattr(evidence.pair, role).named_parameters()
    if damaged := [name for name, weight in weights if not weight.isfinite().all()]:
        advice = f"The {role} has weights that are not finite ({listed(damaged)}). Download or export it again."
    else:
        advice = f"The {role}'s weights are finite, but its activations overflow. Try --dtype bfloat16 or float32."
    return Finding("finite", f"the {role} gives NaN or infinity{where}, also without a cache", "checkpoint", advice)


def taps_finding(evidence: Evidence) -> Finding:
    own, trials = list(evidence.taps), evidence.neighbours
    if not trials:
        return Finding("taps", f"{own} has no neighbours to try")
    best = max(trials, key=lambda taps: (trials[taps].gains, trials[taps].change))
    if not trials[best].gains:
        found = f"none of {len(trials)} neighbours of {own} is significantly better"
        found += f"; the best, {list(best)}, gives {trials[best]}"
        return lead("taps", found) if evidence.has_open_taps else Finding("taps", found)
    advice = (
        f"Set target_layer_ids to {list(best)} in the drafter's config.json, and run the doctor again. "
        "Entry i is the output of layer i; formats that index hidden_states count one higher."
    )
    return Finding("taps", f"{list(best)} in place of {own} gives {trials[best]}", "checkpoint", advice)


def floor_finding(own: float, others: dict[str, float]) -> Finding:
    """`others` holds the acceptance length under each other condition that was tried."""
    if own >= FLOOR:
        return Finding("floor", f"{own:.2f} is clear of 1, the score of a drafter that is never right")
    found = f"{own:.2f} is near the floor of 1" + "".join(f"; {value:.2f} {name}" for name, value in others.items())
    if max(others.values(), default=0) >= LIFTED:
        return Finding("floor", found, "workload", "The drafter works, but not here: --no-draft will be faster.")
    advice = (
        "The drafter is hardly ever right. Check that it was trained for this very target (not its base model or "
        "another fine-tune), that its weights are trained, its rope settings, and any mask_token_id and "
        "target_layer_ids that it has."
    )
    return Finding("floor", found, "checkpoint", advice)
