"""`dflash compare`."""

from dflash.cli.command import Command, Given
from dflash.cli.eval_options import PRECISION_FLAG, TOLERANCE_FLAG
from dflash.cli.flags import PATH, Flag
from dflash.cli.results import check_outputs
from dflash.files import write_atomically

_REPORT = Flag("report", PATH, "Write an HTML page of the requests that fell, and where in their text.")
_ARGUMENTS = {"base": "The baseline's run file.", "new": "The new run's file."}


def compare(given: Given) -> int:
    """Compare two runs, prompt by prompt.

    Exits with 1 on a regression, and with 2 if the runs cannot be compared.
    """
    from dflash.eval import comparison, load_run
    from dflash.eval.text import format_comparison

    check_outputs(given)
    runs = load_run(given["base"]), load_run(given["new"])
    rules = {key: given[key] for key in ("tolerance", "across_precision") if key in given}
    result = comparison.compare(*runs, **rules)
    print(format_comparison(result), flush=True)
    if "report" in given:
        from dflash.eval.report import render_comparison

        write_atomically(given["report"], render_comparison(*runs, **rules))
    return int(result.regression)


COMMAND = Command(compare, [TOLERANCE_FLAG, PRECISION_FLAG, _REPORT], _ARGUMENTS, on_ranks=False)
