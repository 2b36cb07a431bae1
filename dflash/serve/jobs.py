"""Admission control: which HTTP requests have a place in the batch or the queue, and where their pieces wait."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from dflash.engine.async_engine import AsyncEngine
from dflash.errors import DFlashError
from dflash.request import Piece
from dflash.scheduler.request import Request
from dflash.serve.errors import ApiError
from dflash.serve.health import Health
from dflash.serve.metrics import Metrics

# Writing a chunk takes the GIL from the engine's thread. Beyond this rate, a chunk holds several steps.
_CHUNKS_PER_SECOND = 1500


class HttpJob:
    """One HTTP request. Its pieces wait here, so the engine never waits for a reader."""

    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self.requests: list[Request] = []  # one for each choice
        self.stream = False
        self.started: set[int] = set()  # the choices that have had a piece
        self.places = 0  # in the batch and the queue: one for each choice that has not ended
        self.error: ApiError | None = None
        self.pieces: dict[int, list[Piece]] = {}  # by choice
        self.changed = asyncio.Event()

    async def news(self) -> dict[int, list[Piece]]:
        """Returns the pieces since the last call. Unless it streams, there is news only when all choices have ended."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        pieces, self.pieces = self.pieces, {}
        return pieces


class JobQueue:
    """All of it runs on the event loop."""

    def __init__(self, engine: AsyncEngine, metrics: Metrics, health: Health, capacity: int) -> None:
        self._engine, self._metrics, self._health = engine, metrics, health
        self._capacity, self._taken = capacity, 0
        self._closed: str | None = None
        self._jobs: set[HttpJob] = set()
        self._due: set[HttpJob] = set()  # streams with pieces that they were not woken for
        self._wake_is_scheduled = False

    @property
    def closed(self) -> str | None:
        """Why nothing more runs."""
        return self._closed or self._engine.stopped

    @contextmanager
    def job(self) -> Iterator[HttpJob]:
        """Holds a place while the prompt is read. Whatever still runs at the end is aborted."""
        job = HttpJob()
        self._hold(job, 1)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self.abandon(job)
            self._jobs.remove(job)

    def start(self, job: HttpJob, requests: list[Request], stream: bool) -> None:
        if len(requests) > self._capacity:
            message = f"n and the prompts make {len(requests)} choices; the batch and the queue hold {self._capacity}"
            raise ApiError(message, "n")
        self._hold(job, len(requests))
        job.requests, job.stream = requests, stream
        self._engine.submit(requests, [partial(self._receive, job, index) for index in range(len(requests))])

    def abandon(self, job: HttpJob) -> None:
        self._fail(job, ApiError("the client left", status=499))

    def close(self, reason: str) -> None:
        """Fails all that has not ended, and all that comes later."""
        self._closed = self._closed or reason
        for job in self._jobs:
            self._fail(job, ApiError(reason, status=503))

    def _receive(self, job: HttpJob, index: int, piece: Piece | DFlashError) -> None:
        if isinstance(piece, DFlashError):
            self._fail(job, ApiError(str(piece), status=503))
            return
        is_first = not job.started
        if index not in job.started and piece.token_ids:
            self._metrics.first_token.observe(time.monotonic() - job.arrived)
        job.started.add(index)
        if piece.completion:
            self._metrics.count(piece.completion)
            if failure := job.requests[index].progress.failure:
                self._health.doubt()
                status = 400 if failure.kind == "grammar" else 500  # a client would try a 500 again, in vain
                self._fail(job, ApiError(failure.message, status=status, code=failure.kind))
        if job.error:
            return
        job.pieces.setdefault(index, []).append(piece)
        if piece.completion:
            job.places -= 1
            self._taken -= 1
        if not job.places or (job.stream and is_first):  # the first and the last piece never wait
            job.changed.set()
        elif job.stream:
            self._due.add(job)
            if not self._wake_is_scheduled:
                self._wake_is_scheduled = True
                asyncio.get_running_loop().call_soon(self._wake_streams)

    def _wake_streams(self) -> None:
        due, self._due = [job for job in self._due if job.pieces], set()
        for job in due:
            job.changed.set()
        self._wake_is_scheduled = bool(due)
        if due:
            chunks = sum(len(job.pieces) for job in due)
            asyncio.get_running_loop().call_later(chunks / _CHUNKS_PER_SECOND, self._wake_streams)

    def _hold(self, job: HttpJob, places: int) -> None:
        if self.closed:
            raise ApiError(self.closed, status=503)
        if self._taken - job.places + places > self._capacity:
            raise ApiError("the queue is full; try again shortly", status=429, code="queue_full")
        self._taken += places - job.places
        job.places = places

    def _fail(self, job: HttpJob, error: ApiError) -> None:
        if job.places:
            self._taken -= job.places
            job.places, job.error = 0, error
            job.changed.set()
            self._engine.abort(job.requests)
