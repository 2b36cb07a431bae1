"""Detects that another rank has died or hangs, and reports it or ends the process."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from dflash.errors import RankError
from dflash.parallel.environment import TIMEOUT, launched_rank

_BROKEN = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|[Tt]imed? ?out|Socket closed|NCCL error|remote proc"
)
_GRACE_SECONDS = 5.0  # the host's own timeout comes first, and raises


class LostRankError(RankError):
    """The ranks have lost contact with each other."""


def _lost(cause: str) -> LostRankError:
    return LostRankError(
        f"rank {launched_rank()} lost contact with another rank, which has ended or did not answer in time "
        f"({TIMEOUT}): {cause}"
    )


@contextmanager
def detect_lost_rank() -> Iterator[None]:
    """Raises `LostRankError` for a dead peer. Gloo gives a bare `RuntimeError`, known only by its text."""
    try:
        yield
    except RuntimeError as error:
        if found := _BROKEN.search(str(error)):
            raise _lost(str(error)[found.start() :].splitlines()[0].split(". ")[0][:200]) from None
        raise


def exit_now(message: object) -> NoReturn:
    """Prints an error and exits at once. An orderly exit would wait for a collective that will never end."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os.write(2, f"error: {message}\n".encode(errors="backslashreplace"))
    os._exit(2)


class Watchdog:
    """Ends the process if a `with` block lasts too long.

    NCCL's own timeout does not cover a graph's replay, and no exception reaches a thread that waits for the GPU.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadlines = seconds, list[float]()
        threading.Thread(target=self._watch, name="dflash-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._deadlines.append(time.monotonic() + self._seconds + _GRACE_SECONDS)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._deadlines.pop()
        if isinstance(error, LostRankError):  # the GPU may be stuck already, so cleaning up gets little time
            self._seconds = 0

    def _watch(self) -> None:
        while not any(deadline < time.monotonic() for deadline in self._deadlines[-1:]):
            time.sleep(0.5)
        exit_now(_lost("the GPU still waits for it"))
