"""The one thread that touches the engine."""

import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from dflash.engine.engine import Engine
from dflash.serve.desk import Delivery, Job
from dflash.serve.metrics import Metrics


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, deliver: Callable[[list[Delivery]], object]) -> None:
        self._engine, self._metrics, self._deliver = engine, metrics, deliver
        self._backlog: deque[tuple[Job, int]] = deque()
        self._added: dict[int, tuple[Job, int]] = {}  # by request id
        self._unanswered: set[int] = set()

    def run(self, inbox: SimpleQueue[Job | None]) -> None:
        """Until the inbox gives None."""
        while True:
            while not (inbox.empty() and (self._added or self._backlog)):
                if (job := inbox.get()) is None:
                    return
                self._take(job)
            self._feed()
            self._step()

    def _take(self, job: Job) -> None:
        if not job.error:
            self._backlog.extend((job, index) for index in range(len(job.orders)))
            return
        self._backlog = deque(entry for entry in self._backlog if entry[0] is not job)
        for request_id, (owner, _) in self._added.items():
            if owner is job:
                self._engine.abort(request_id)
        self._publish()

    def _feed(self) -> None:
        """A step looks at every request that was added, so the engine gets only enough to refill its batch."""
        while self._backlog and len(self._added) < 2 * self._engine.options.max_batch:
            job, index = self._backlog.popleft()
            request_id = self._engine.add(*job.orders[index])
            self._added[request_id] = job, index
            self._unanswered.add(request_id)

    def _step(self) -> None:
        deliveries = []
        for piece in self._engine.step():
            job, index = self._added[piece.request_id]
            deliveries.append((job, index, piece))
            if piece.request_id in self._unanswered:
                self._unanswered.remove(piece.request_id)
                if piece.token_ids:
                    self._metrics.first_token.observe(time.monotonic() - job.arrived)
            if piece.completion:
                del self._added[piece.request_id]
                self._metrics.count(piece.completion)
        self._publish()
        if deliveries:
            self._deliver(deliveries)  # all in one call: each costs the event loop a wake-up

    def _publish(self) -> None:
        self._metrics.load = self._engine.stats(), len(self._backlog)
