"""`dflash doctor`."""

from contextlib import ExitStack

from dflash.cli.command import Given
from dflash.cli.eval_options import EVAL_FLAGS, EvalCommand, measure, opened_engine, opened_server
from dflash.cli.flags import NAME_OR_PATH, TEXT, Flag
from dflash.cli.options import engine_options, sampling_params
from dflash.cli.results import Results
from dflash.errors import CheckpointError, OptionError

_OWN_FLAGS = (
    Flag("reference", NAME_OR_PATH, "Prompts that the drafter is known to suit. Default: built-in ones."),
    Flag("served_model_name", TEXT, "With --base-url, the model to ask for, if the server lists several."),
)


def doctor(given: Given) -> int:
    """Say why acceptance is low: the checkpoint, the engine or the workload.

    Exits with 1 if the checkpoint or the engine is at fault. --config may be a gate's file.
    With --base-url, it rescores a server's answers with the local weights of --model and --draft.
    """
    from dflash.eval.doctor.checkpoint_checks import refusal_finding
    from dflash.eval.doctor.entry import require_chain
    from dflash.eval.doctor.examine import examine
    from dflash.eval.doctor.examine_server import examine_server
    from dflash.eval.doctor.findings import Diagnosis
    from dflash.eval.text import format_run
    from dflash.prompts import load_prompts

    require_chain(engine_options(given, speculation="chain"))
    reference = load_prompts(given["reference"]) if "reference" in given else None
    with Results(given) as results, ExitStack() as stack:
        server = None
        if "base_url" in given:
            server = stack.enter_context(opened_server(given, given.get("served_model_name")))
            given = {"model": server.target} | given
        elif "served_model_name" in given:
            raise OptionError("--served-model-name is for a running server; give --base-url, or leave that out")
        try:
            engine, prompts = stack.enter_context(opened_engine(given))
        except CheckpointError as error:
            diagnosis = Diagnosis([refusal_finding(engine_options(given, speculation="chain"), error)])
        else:
            run, params = measure(given, server or engine, prompts, results), sampling_params(given)
            print(format_run(run), end="\n\n", flush=True)
            if server:
                diagnosis = examine_server(engine, server, run, prompts, params, reference, progress=True)
            else:
                diagnosis = examine(engine, run, prompts, params, reference, progress=True)
        print(diagnosis, flush=True)
    return int(not diagnosis.passed)


COMMAND = EvalCommand(doctor, (*EVAL_FLAGS, *_OWN_FLAGS))
