"""`dflash check`."""

from dflash.cli.command import Command, Given
from dflash.cli.eval_options import EVAL_FLAGS, GATE_FLAGS, measure, opened
from dflash.cli.results import Results

_RULES = "min_acceptance", "min_request_acceptance", "tolerance", "across_precision"


def check(given: Given) -> int:
    """Measure acceptance, and gate CI on it.

    Exits with 1 under a floor, on a regression against the baseline, or if a request went wrong.
    --deterministic (batch-invariant kernels) is on wherever it is supported.
    With --base-url, it gates a running server.
    """
    from dflash.eval import gate, load_run, render_junit, render_markdown
    from dflash.eval.text import format_run

    rules = {key: given[key] for key in _RULES if key in given}
    baseline = load_run(given["baseline"]) if given.get("baseline") else None
    gate.require_rules(baseline=baseline, **rules)
    with Results(given) as results:
        with opened(given | {"gate": True}) as (engine, prompts):
            run = measure(given, engine, prompts, results, baseline)
        print(format_run(run), end="\n\n", flush=True)
        verdict = gate.check(run, baseline=baseline, **rules)
        results.write("junit", lambda: render_junit(verdict))
        results.write("markdown", lambda: render_markdown(verdict))
        print(verdict, flush=True)
    return int(not verdict.passed)


COMMAND = Command(check, GATE_FLAGS + EVAL_FLAGS)
