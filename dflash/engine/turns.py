"""Lets threads use one engine in turn."""

import threading
from collections.abc import Callable
from typing import TypeVar

from dflash.errors import DFlashError

T = TypeVar("T")

_RECHECK_SECONDS = 0.05  # an interrupt can keep a thread from announcing the end of its turn


class Turns:
    """A lock that is taken in the order of arrival. Python's own would let a thread that steps starve all others."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: dict[int, bool] = {}  # by thread id, whether its work is shared; the first has the turn
        self._inside: set[int] = set()
        self._turn_ended = threading.Condition()

    @property
    def is_mine(self) -> bool:
        """Whether this thread is inside `take`, as it can be for a signal handler."""
        me = threading.get_ident()
        return me in self._inside and me in self._queue

    def take(self, work: Callable[[], T], shared: bool = False) -> T:
        """Runs `work` while no other thread runs any."""
        me = threading.get_ident()
        if self.is_mine:
            raise DFlashError("the engine was called from inside one of its own calls, as by a signal handler")
        # The queue's entry is removed twice, so that one interrupt cannot leave it there for the others to wait on.
        try:
            self._inside.add(me)
            try:
                self._wait_for(lambda: self._is_first(me, shared))
                with self._lock:
                    return work()
            finally:
                self._queue.pop(me, None)
        finally:
            self._inside.discard(me)
            self._queue.pop(me, None)
            self._announce()

    def _is_first(self, me: int, shared: bool) -> bool:
        self._queue.setdefault(me, shared)
        return next(iter(self._queue.copy())) == me

    def repeat_until(self, done: Callable[[], bool], work: Callable[[], object]) -> None:
        """One thread does the work for all that wait, and each leaves as soon as its own `done` is true."""
        while not done():
            if self._another_does_the_work():
                self._wait_for(lambda: done() or not self._another_does_the_work())
            else:
                self.take(lambda: done() or work(), shared=True)

    def _another_does_the_work(self) -> bool:
        me = threading.get_ident()
        return not self.is_mine and any(shared and thread != me for thread, shared in self._queue.copy().items())

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            with self._turn_ended:
                self._turn_ended.wait_for(condition, _RECHECK_SECONDS)

    def _announce(self) -> None:
        with self._turn_ended:
            self._turn_ended.notify_all()
