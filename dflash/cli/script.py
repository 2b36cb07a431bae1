"""Gives the scripts beside the package the command line's exit codes."""

import sys
from collections.abc import Callable
from typing import NoReturn

from dflash.errors import DFlashError


def run_script(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except DFlashError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
