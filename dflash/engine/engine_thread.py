"""The thread that steps an `AsyncEngine`, and hands each step's pieces to the event loops that wait for them."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from dflash.engine.core import Abort, Add, Command, EngineCore, Stats, logger
from dflash.engine.lockstep import LockstepCore
from dflash.engine.outputs import AnswerReader
from dflash.errors import DFlashError, RankError
from dflash.request import Piece
from dflash.scheduler.request import Request

_CLOSED = "the engine is closed"
_HEARTBEAT_SECONDS = 0.25  # an idle first rank must speak before the others time out

Listener = Callable[[Piece | DFlashError], object]
"""Gets a request's pieces, on its event loop. An error means that the engine has stopped, and that no more come."""


class EngineStoppedError(DFlashError):
    """The engine is closed, or has died."""


class Subscription(NamedTuple):
    reader: AnswerReader
    listener: Listener
    loop: asyncio.AbstractEventLoop
    incremental: bool  # else it gets one piece, with the whole answer


Delivery = tuple[Subscription, Piece | DFlashError]


class EngineThread:
    def __init__(self, core: EngineCore) -> None:
        self.stopped: str | None = None  # why it takes no more requests
        self.error: BaseException | None = None  # what it died of
        self._core: EngineCore | None = core
        self._ranks = core if isinstance(core, LockstepCore) else None
        self.takes_calls = self._ranks is None or self._ranks.is_first_rank
        self._subscriptions: dict[Request, Subscription] = {}
        self._inbox: set[Request] = set()
        self._commands: deque[Command] = deque()
        self._closing = False
        self._stats = core.turns.take(core.current_stats)
        self._stats_are_stale = False
        self._changed = threading.Condition()  # guards `stopped`, the commands and the stats
        self._thread = threading.Thread(target=self._run, args=(core,), name="dflash-engine", daemon=True)
        self._thread.start()

    def submit(self, subscriptions: list[Subscription]) -> None:
        if not self.takes_calls:
            raise RankError("only the first rank of an AsyncEngine takes requests; see is_first_rank")
        with self._changed:
            if self.stopped:
                raise EngineStoppedError(self.stopped)
            for subscription in subscriptions:
                subscription.reader.request.inbox = self._inbox
                self._subscriptions[subscription.reader.request] = subscription
            self.send(Add(subscription.reader.request) for subscription in subscriptions)

    def send(self, commands: Iterable[Command]) -> None:
        with self._changed:
            self._commands.extend(commands)
            self._changed.notify_all()

    def stats(self) -> Stats:
        """Waits only if a command has yet to be carried out."""
        with self._changed:
            self._changed.wait_for(lambda: self._core is None or not (self._commands or self._stats_are_stale))
            return self._stats

    def close(self) -> None:
        """Stops after the present step. Any rank but the first waits until that one closes."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, core: EngineCore) -> None:
        reason = _CLOSED
        try:
            while self._take_commands(core):
                _deliver(core.turns.take(lambda: self._step(core)))
        except RankError as error:
            self.error, reason = error, str(error)
        except BaseException as error:
            logger.exception("the engine has died")
            self.error, reason = error, f"the engine has died ({type(error).__name__}) and must be started again"
        with self._changed:
            self.stopped, self._core, self._ranks = reason, None, None
            self._changed.notify_all()
        _deliver([(subscription, EngineStoppedError(reason)) for subscription in self._subscriptions.values()])
        self._subscriptions.clear()

    def _take_commands(self, core: EngineCore) -> bool:
        """Waits for something to do, and moves the commands to the core. Returns whether to go on."""
        has_work = core.turns.take(lambda: core.has_work) or bool(self._inbox)
        with self._changed:
            if self.takes_calls and not has_work:
                patience = _HEARTBEAT_SECONDS if self._ranks else None
                self._changed.wait_for(lambda: self._commands or self._closing, patience)
            commands = [self._commands.popleft() for _ in range(len(self._commands))]
            if closing := self._closing:
                self.stopped = _CLOSED if self.takes_calls else None
                commands += map(Abort, self._subscriptions)  # the core may live on, in an `Engine`
            self._stats_are_stale = bool(commands)
        if self._ranks:
            commands, closing = self._ranks.broadcast(commands, closing)
        if commands:
            core.commands.extend(commands)
            core.turns.take(lambda: self._publish_stats(core))
        return not closing

    def _step(self, core: EngineCore) -> list[Delivery]:
        core.step(contained=(Exception,))  # no caller's signal handler can have raised it on this thread
        self._publish_stats(core)
        deliveries: list[Delivery] = []
        for request in self._inbox:
            subscription = self._subscriptions.get(request)
            if subscription and (request.is_finished or (subscription.incremental and subscription.reader.has_news())):
                deliveries.append((subscription, subscription.reader.read()))
        for request in self._inbox:
            if request.is_finished:
                self._subscriptions.pop(request, None)
        self._inbox.clear()
        return deliveries

    def _publish_stats(self, core: EngineCore) -> None:
        stats = core.current_stats()
        with self._changed:
            self._stats, self._stats_are_stale = stats, False
            self._changed.notify_all()


def _deliver(deliveries: list[Delivery]) -> None:
    """Each loop gets all its pieces in one call, because each call costs it a wake-up."""
    by_loop = defaultdict(list)
    for subscription, news in deliveries:
        by_loop[subscription.loop].append((subscription.listener, news))
    for loop, calls in by_loop.items():
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            loop.call_soon_threadsafe(_call_listeners, calls)


def _call_listeners(calls: list[tuple[Listener, Piece | DFlashError]]) -> None:
    for listener, news in calls:
        try:
            listener(news)
        except Exception:  # the other requests of this step must get their pieces all the same
            logger.exception("a listener raised")
