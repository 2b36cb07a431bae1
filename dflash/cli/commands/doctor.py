"""`dflash doctor`."""

from contextlib import ExitStack

from dflash.cli.command import Given
from dflash.cli.eval_options import EVAL_FLAGS, EvalCommand, measure, opened
from dflash.cli.flags import NAME_OR_PATH, Flag
from dflash.cli.options import engine_options, sampling_params
from dflash.cli.results import Results
from dflash.errors import CheckpointError

_REFERENCE = Flag("reference", NAME_OR_PATH, "Prompts that the drafter is known to suit. Default: built-in ones.")


def doctor(given: Given) -> int:
    """Say why acceptance is low: the checkpoint, the engine or the workload.

    Exits with 1 if the checkpoint or the engine is at fault. --config may be a gate's file.
    """
    from dflash.eval.doctor.checkpoint_checks import refusal_finding
    from dflash.eval.doctor.examine import examine, require_chain
    from dflash.eval.doctor.findings import Diagnosis
    from dflash.eval.text import format_run
    from dflash.prompts import load_prompts

    options = engine_options(given, speculation="chain")
    require_chain(options)
    reference = load_prompts(given["reference"]) if "reference" in given else None
    with Results(given) as results, ExitStack() as stack:
        try:
            engine, prompts = stack.enter_context(opened(given))
        except CheckpointError as error:
            diagnosis = Diagnosis([refusal_finding(options, error)])
        else:
            run = measure(given, engine, prompts, results)
            print(format_run(run), end="\n\n", flush=True)
            diagnosis = examine(engine, run, prompts, sampling_params(given), reference, progress=True)
        print(diagnosis, flush=True)
    return int(not diagnosis.passed)


COMMAND = EvalCommand(doctor, (*EVAL_FLAGS, _REFERENCE))
