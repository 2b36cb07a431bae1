"""The exit codes of errors, which the command line shares with the scripts beside the package."""

import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from dflash.errors import DFlashError, InternalError

BAD_INPUT, INTERNAL_ERROR = 2, 3  # 1 is a failed check, and Python's own code for an exception


def run_script(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except Exception as error:
        exit_with(error)


def exit_with(error: BaseException) -> NoReturn:
    """Prints the error, with its traceback if nobody expected it, and exits with its code."""
    try:
        if isinstance(error, DFlashError):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, MemoryError):
            print("error: out of memory", file=sys.stderr)
        else:
            traceback.print_exception(error)
            print("error: this is an internal error, and no result; please report it", file=sys.stderr)
    finally:  # printing can fail too, and must not change the code
        sys.exit(exit_code(error))


def exit_code(error: BaseException) -> int:
    return (
        BAD_INPUT
        if isinstance(error, DFlashError | OSError) and not isinstance(error, InternalError)
        else INTERNAL_ERROR
    )
