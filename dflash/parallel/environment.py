"""What `torchrun` or `accelerate launch` tells a process. It needs no torch."""

import math
import os

from dflash.errors import OptionError

TIMEOUT = "DFLASH_TIMEOUT"


def launched_ranks() -> int:
    """How many processes were started. A job system may set `WORLD_SIZE` with no place to meet, which is no launch."""
    return _whole("WORLD_SIZE", 1) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1


def launched_rank() -> int:
    return _whole("RANK", 0) if launched_ranks() > 1 else 0


def local_rank() -> int:
    """This process's number on its machine."""
    return _whole("LOCAL_RANK", 0) if launched_ranks() > 1 else 0


def timeout_seconds() -> float:
    """How long a rank waits for another."""
    text = os.environ.get(TIMEOUT) or "600"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 1e6:
        raise OptionError(f"{TIMEOUT} must be a number of seconds from 1 to 1000000, not {text!r:.40}")
    return seconds


def _whole(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise OptionError(f"the environment's {name} must be a whole number, not {text!r:.40}")
    return int(text)
