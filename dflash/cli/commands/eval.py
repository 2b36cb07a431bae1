"""`dflash eval`."""

from dflash.cli.command import Given
from dflash.cli.eval_options import EVAL_FLAGS, EvalCommand, measure, opened


def eval(given: Given) -> int:
    """Measure acceptance length on a set of prompts.

    --speculation defaults to chain, as in published figures. Exits with 1 if a request ended with an error.
    """
    with opened(given) as (engine, prompts):
        run = measure(given, engine, prompts)

    from dflash.eval.text import format_run

    print(format_run(run))
    return int(any(request.finish_reason == "error" for request in run.requests))


COMMAND = EvalCommand(eval, EVAL_FLAGS)
