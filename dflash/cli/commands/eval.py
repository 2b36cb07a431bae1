"""`dflash eval`."""

from dflash.cli.command import Given
from dflash.cli.eval_options import EVAL_FLAGS, EvalCommand, measure, opened
from dflash.cli.results import Results


def eval(given: Given) -> int:
    """Measure acceptance length on a set of prompts, here or on a running server.

    --speculation defaults to chain, as in published figures. Exits with 1 if a request ended with an error.
    """
    from dflash.eval.text import format_run

    with Results(given) as results:
        with opened(given) as (engine, prompts):
            run = measure(given, engine, prompts, results)
        print(format_run(run), flush=True)
    return int(any(request.finish_reason in ("error", "abort") for request in run.requests))


COMMAND = EvalCommand(eval, EVAL_FLAGS)
