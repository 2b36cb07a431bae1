"""The recurrent states of running requests, and snapshots of them for the prefix cache.

A state cannot be rolled back, so a prefix can be reused only at a page boundary where a snapshot was taken. The host
orders one by a *mark*, and the device takes it when the request's length passes there. Nobody knows where an answer
will end, so marks run ahead of it, and each snapshot replaces the one before.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from dflash.cache.pages import MARKS, SCRATCH_PAGE, PageAllocator
from dflash.cache.plan import CachePlan
from dflash.engine.state import Request
from dflash.engine.work import Work

# A chat template may end a prompt with this many tokens that it leaves out of the next turn, such as "<think>".
_TEMPLATE_TAIL = 8


class _Mark(NamedTuple):
    position: int
    state: int


@dataclass
class _Holding:
    slot: int
    state: int
    marks: dict[int, _Mark] = field(default_factory=dict)  # by entry
    marked: int = 0  # the furthest position that had a mark
    latest: bytes | None = None  # the key of the last snapshot inside the answer


class Snapshots:
    def __init__(self, pool: PageAllocator, plan: CachePlan) -> None:
        self._pool, self._plan = pool, plan
        self._stride = -(-plan.block_size // plan.page_size) * plan.page_size
        self._held: dict[Request, _Holding] = {}

    @property
    def free(self) -> int:
        """States that a request can have. Any that is marked for a snapshot is given up to one."""
        return self._pool.capacity - len(self._held)

    def longest(self, keys: list[bytes]) -> int:
        """How many of these pages the furthest snapshot covers."""
        return next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._pool), 0)

    def admit(self, request: Request, hit: int, shared: int, work: Work) -> tuple[int, int]:
        """Returns the request's state, and the snapshot after `hit` pages, which can be the same.

        The target's K/V were found for `shared` pages: prompts branch there, so it is worth a snapshot.
        """
        assert request.slot is not None
        snapshot = SCRATCH_PAGE
        if hit:
            snapshot = self._pool.share(request.keys[hit - 1])
            self._pool.give_back([snapshot])  # it is now the last to be evicted
        if not self._pool.free:
            holding = next(holding for holding in reversed(self._held.values()) if holding.marks)
            entry, mark = holding.marks.popitem()
            work.marks[holding.slot, entry] = 0, SCRATCH_PAGE
            self._pool.give_back([mark.state])
        holding = self._held[request] = _Holding(request.slot, self._pool.take(1)[0])
        if self._plan.prefix_caching:
            size, length = self._plan.page_size, request.length
            for pages in dict.fromkeys(((length - 1) // size, (length - _TEMPLATE_TAIL) // size, shared)):
                if pages > hit and self._pool.free:
                    self._mark(holding, pages * size, work)
            self.look_ahead(request, length - 1, length + self._plan.block_size, work)
        return holding.state, snapshot

    def look_ahead(self, request: Request, after: int, until: int, work: Work) -> None:
        """Marks the answer between two positions. The device's length must not be above `after`."""
        holding = self._held[request]
        first = (max(after, holding.marked) // self._stride + 1) * self._stride
        for position in range(first, min(until, request.limit) + 1, self._stride):
            # Unlike a prompt's, most of these are soon replaced: they do not evict the newest snapshots.
            if self._plan.prefix_caching and self._pool.free > min(self._pool.evictable, 2 * len(self._held)):
                self._mark(holding, position, work)

    def _mark(self, holding: _Holding, position: int, work: Work) -> None:
        entry = next((entry for entry in range(MARKS) if entry not in holding.marks), None)
        if entry is not None:
            holding.marks[entry] = work.marks[holding.slot, entry] = _Mark(position, *self._pool.take(1))
            holding.marked = max(holding.marked, position)

    def collect(self, request: Request, cached: int) -> None:
        """Publishes the snapshots that the request has passed."""
        holding = self._held[request]
        for entry, (position, state) in sorted(holding.marks.items(), key=lambda item: item[1]):
            if position > cached:
                break
            del holding.marks[entry]
            key = request.keys[position // self._plan.page_size - 1]
            if self._pool.publish(state, key) and position >= len(request.prompt):
                if holding.latest is not None:
                    self._pool.forget(holding.latest)
                holding.latest = key
            self._pool.give_back([state])

    def release(self, request: Request) -> None:
        holding = self._held.pop(request)
        self._pool.give_back([holding.state, *(mark.state for mark in holding.marks.values())])
