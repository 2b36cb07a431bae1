"""Reads the environment that `torchrun` or `accelerate launch` gives a process. It needs no torch."""

import math
import os

from dflash.errors import OptionError

TIMEOUT = "DFLASH_TIMEOUT"


def launched_ranks() -> int:
    """Returns the launch's world size. A job system may set `WORLD_SIZE` with no rendezvous, which is no launch."""
    return _integer_variable("WORLD_SIZE", 1) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1


def launched_rank() -> int:
    return _integer_variable("RANK", 0) if launched_ranks() > 1 else 0


def local_rank() -> int:
    """Returns this process's rank on its own machine."""
    return _integer_variable("LOCAL_RANK", 0) if launched_ranks() > 1 else 0


def timeout_seconds() -> float:
    """Returns how long a rank waits for another."""
    text = os.environ.get(TIMEOUT) or "600"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 1e6:
        raise OptionError(f"{TIMEOUT} must be a number of seconds from 1 to 1000000, not {text!r:.40}")
    return seconds


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise OptionError(f"the environment's {name} must be a whole number, not {text!r:.40}")
    return int(text)
