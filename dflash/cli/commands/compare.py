"""`dflash compare`."""

from dflash.cli.command import Command, Given
from dflash.cli.eval_options import TOLERANCE_FLAG


def compare(given: Given) -> int:
    """Compare two runs, prompt by prompt.

    Exits with 1 on a regression, and with 2 if the runs cannot be compared.
    """
    from dflash.eval import comparison, load_run
    from dflash.eval.text import format_comparison

    tolerance = given.get("tolerance", comparison.TOLERANCE)
    result = comparison.compare(load_run(given["base"]), load_run(given["new"]), tolerance=tolerance)
    print(format_comparison(result))
    return int(result.regression)


COMMAND = Command(
    compare, [TOLERANCE_FLAG], {"base": "The baseline's run file.", "new": "The new run's file."}, on_ranks=False
)
