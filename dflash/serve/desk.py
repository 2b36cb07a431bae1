"""The event loop's side of the engine: who has a place in the queue, and where each piece goes."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from dflash.request import Piece
from dflash.serve.errors import ApiError
from dflash.serve.reader import Order

# Writing a chunk takes the interpreter's lock from the engine. Beyond this rate, a chunk holds several steps.
_CHUNKS_PER_SECOND = 1500


class Job:
    """One HTTP request. Its pieces wait here, so the engine never waits for a reader."""

    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self.orders: list[Order] = []
        self.stream = False
        self.answered = False
        self.places = 0  # in the batch and the queue: one for each choice that has not ended
        self.error: ApiError | None = None
        self.pieces: dict[int, list[Piece]] = {}  # by choice
        self.changed = asyncio.Event()

    async def news(self) -> dict[int, list[Piece]]:
        """The pieces since the last call. Unless it streams, there is news only when all choices have ended."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        pieces, self.pieces = self.pieces, {}
        return pieces


Delivery = tuple[Job, int, Piece]


class Desk:
    """Only `outbox` is for other threads."""

    def __init__(self, capacity: int) -> None:
        # A job goes out once to start, and once more, with an error, if it is to be aborted. None ends the worker.
        self.outbox: SimpleQueue[Job | None] = SimpleQueue()
        self.closed: str | None = None  # why nothing more runs
        self._capacity, self._taken = capacity, 0
        self._jobs: set[Job] = set()
        self._due: set[Job] = set()  # streams with pieces that they were not woken for
        self._resting = False

    @contextmanager
    def job(self) -> Iterator[Job]:
        """Holds a place while the prompt is read. Whatever still runs at the end is aborted."""
        job = Job()
        self._hold(job, 1)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self.abandon(job)
            self._jobs.remove(job)

    def start(self, job: Job, orders: list[Order], stream: bool) -> None:
        if len(orders) > self._capacity:
            message = f"n and the prompts make {len(orders)} choices; the batch and the queue hold {self._capacity}"
            raise ApiError(message, "n")
        self._hold(job, len(orders))
        job.orders, job.stream = orders, stream
        self.outbox.put(job)

    def deliver(self, deliveries: list[Delivery]) -> None:
        for job, index, piece in deliveries:
            if job.error:
                continue
            if piece.completion and piece.completion.finish_reason == "error":
                self._fail(job, ApiError("the target's logits were not finite", status=500, code="not_finite"))
                continue
            job.pieces.setdefault(index, []).append(piece)
            if piece.completion:
                job.places -= 1
                self._taken -= 1
            if not job.places or (job.stream and not job.answered):  # the first and the last piece never wait
                job.answered = True
                job.changed.set()
            elif job.stream:
                self._due.add(job)
        if not self._resting:
            self._wake_streams()

    def _wake_streams(self) -> None:
        due, self._due = [job for job in self._due if job.pieces], set()
        for job in due:
            job.changed.set()
        self._resting = bool(due)
        if due:
            chunks = sum(len(job.pieces) for job in due)
            asyncio.get_running_loop().call_later(chunks / _CHUNKS_PER_SECOND, self._wake_streams)

    def abandon(self, job: Job) -> None:
        self._fail(job, ApiError("the client left", status=499))

    def close(self, reason: str) -> None:
        """Fails all that has not ended, and all that comes later."""
        self.closed = self.closed or reason
        for job in self._jobs:
            self._fail(job, ApiError(reason, status=503))

    def _hold(self, job: Job, places: int) -> None:
        if self.closed:
            raise ApiError(self.closed, status=503)
        if self._taken - job.places + places > self._capacity:
            raise ApiError("the queue is full; try again shortly", status=429, code="queue_full")
        self._taken += places - job.places
        job.places = places

    def _fail(self, job: Job, error: ApiError) -> None:
        if job.places:
            self._taken -= job.places
            job.places, job.error = 0, error
            job.changed.set()
            if job.orders:
                self.outbox.put(job)
