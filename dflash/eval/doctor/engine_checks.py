"""Checks that the engine computes what the models define."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from dflash.engine.engine import Engine
from dflash.eval.doctor.evidence import Evidence, precision_of
from dflash.eval.doctor.findings import Finding, lead
from dflash.eval.doctor.replay import Case
from dflash.eval.text import listed, printable
from dflash.request import SamplingParams

PROBE_TOKENS = 48
_LEAD = 2  # standard errors; rounding alone moves a short run by a few percent

_PROBES = {
    "alone": "one request in a fresh slot",
    "slot reuse": "one request in a slot that another has left",
    "padding": "three requests padded to four rows",
    "prefix": "one request that starts from a cached prefix",
}
_SUSPECTS = {
    "slot reuse": "A slot keeps state from its last request. Until that is fixed, open an Engine for each batch.",
    "padding": "Batching or padding disturbs real requests. Until that is fixed, use --max-batch 1.",
    "prefix": "A cached prefix is not what prefill gives. Until that is fixed, use --no-prefix-caching.",
}


def run_probes(engine: Engine, cases: Sequence[Case], max_tokens: int) -> dict[str, Evidence]:
    """Makes short greedy runs that each add one hazard, whatever the user's batch and prompts happen to exercise.

    They run on engines of their own, which share the weights, since only a new engine has slots that nobody has used.
    """
    chosen = list(islice(cycle(sorted(cases, key=lambda case: len(case.prompt))), 3))
    params = SamplingParams(max_tokens=min(max(max_tokens, 2 * engine.block_size), PROBE_TOKENS), ignore_eos=True)
    longest = min(max(len(case.prompt) for case in chosen) + params.max_tokens, engine.max_seq_len)
    cache = replace(engine.options.kv_cache, max_bytes=None, pool_ratio=None, avg_seq_len=None, prefix_caching=False)
    options = replace(engine.options, max_batch=4, max_seq_len=longest, kv_cache=cache)

    def probe(fresh: Engine, batch: Sequence[Case]) -> Evidence:
        evidence = Evidence(engine.pair, engine.block_size, precision=precision_of(engine))
        for number, out in enumerate(fresh.generate([case.prompt for case in batch], params)):
            evidence.add(Case(f"row {number}", out.prompt_token_ids, out.token_ids, out.emitted), greedy=True)
        return evidence

    with Engine.from_options(options, engine.pair) as fresh:
        probes = {"alone": probe(fresh, chosen[1:2]), "slot reuse": probe(fresh, chosen[:1])}
    with Engine.from_options(options, engine.pair) as fresh:
        probes["padding"] = probe(fresh, chosen)
    # The first request's text just fills a page, and is the second one's prompt.
    opening = replace(params, max_tokens=max(1, cache.page_sizes[0] + 2 - len(chosen[0].prompt)))
    longest = len(chosen[0].prompt) + opening.max_tokens + params.max_tokens
    if engine.options.kv_cache.prefix_caching is not False and longest <= engine.max_seq_len:
        options = replace(options, max_seq_len=longest, kv_cache=replace(cache, prefix_caching=True))
        with Engine.from_options(options, engine.pair) as fresh:
            (first,) = fresh.generate([chosen[0].prompt], opening)
            evidence = probe(fresh, [replace(chosen[0], prompt=first.prompt_token_ids + first.token_ids)])
            if fresh.stats().prefix_hit_tokens:
                probes["prefix"] = evidence
    return probes


def engine_findings(main: Evidence, probes: dict[str, Evidence]) -> Iterator[Finding]:
    yield text_finding([main, *probes.values()], "The answers are corrupted: do not use them.")
    requests = f"; requests {listed(main.steps.requests)}" if main.steps.found else ""
    layers = _wrong_layers(main)
    if not main.diverges and main.rescored.is_open and main.rescored.z >= _LEAD:
        yield lead("rescoring", _figures(main) + requests)
    else:
        yield _compared("rescoring", _figures(main) + requests, main, layers)
    # A short probe can miss a fault that touches every request, so a hazard is blamed only if it alone fails.
    failed = {name for name, probe in probes.items() if probe.diverges}
    if "slot reuse" in failed:
        failed.discard("prefix")  # that probe reuses a slot too
    for name, probe in probes.items():
        suspect = _SUSPECTS.get(name, "") if failed == {name} and not layers else ""
        yield _compared(name, f"{_PROBES[name]}: {_figures(probe)}", probe, suspect)


def _compared(name: str, figures: str, evidence: Evidence, advice: str) -> Finding:
    return Finding(name, figures, "engine", advice) if evidence.diverges else Finding(name, figures)


def _figures(evidence: Evidence) -> str:
    trial, steps = evidence.rescored, max(evidence.rescored.steps, 1)
    return (
        f"{trial.before / steps:.2f} live, {trial.after / steps:.2f} without a cache; "
        f"{trial.unequal} of {trial.steps} steps differ, {evidence.steps.count} by more than rounding"
    )


def _wrong_layers(main: Evidence) -> str:
    """Returns advice if other taps predict the live steps far better than the configured ones, and else nothing."""
    misses = {taps: trial.unequal / trial.steps for taps, trial in main.as_if.items() if trial.steps >= 8}
    taps = min(misses, key=misses.__getitem__, default=None)
    if taps is None or 3 * misses[taps] >= main.rescored.unequal / main.rescored.steps:
        return ""
    return (
        f"The engine drafts as if its taps were {list(taps)}, while the drafter asks for {list(main.taps)}: "
        "it hands over the wrong layers. Leave target_layer_ids as it is."
    )


def text_finding(all_evidence: list[Evidence], advice: str) -> Finding:
    tokens = sum(evidence.tokens.total for evidence in all_evidence)
    margin, name, at = max(evidence.widest for evidence in all_evidence)
    widest = f"the widest logit margin is {margin:.3g}, at token {at} of {printable(name, 60)}"
    if any(evidence.tokens.conclusive for evidence in all_evidence):
        wrong = sum(evidence.tokens.count for evidence in all_evidence)
        found = f"{wrong} of {tokens} greedy tokens are not the target's own; {widest}"
        return Finding("text", found, "engine", advice)
    found = f"{tokens} greedy tokens are the target's own"
    if margin > 0:
        found += f", up to rounding; {widest}"
    return Finding("text", found)
