"""How the scripts beside the package refuse bad input, with the exit codes that the command line has too."""

import argparse
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from dflash.errors import DFlashError, InternalError

BAD_INPUT, INTERNAL_ERROR = 2, 3  # 1 is a failed check, and Python's own code for an exception


def positive_integer(text: str) -> int:
    """The type of a flag that counts something, of which there must be at least one."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number of at least 1, not {text!r}")
    return int(text)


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
