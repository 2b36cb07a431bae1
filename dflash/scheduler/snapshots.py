"""The recurrent states of running requests, and snapshots of them for the prefix cache.

A state cannot be rolled back, so a prefix can be reused only at a page boundary where a snapshot was taken. The host
orders one by a *mark*, and the device takes it when the request's length passes there. Nobody knows where an answer
will end, so marks run ahead of it, and each snapshot replaces the one before.
"""

from dataclasses import dataclass, field

from dflash.cache.pages import MARKS, SCRATCH_PAGE, PageAllocator
from dflash.cache.plan import CachePlan
from dflash.scheduler.output import Mark, SchedulerOutput
from dflash.scheduler.request import Request

# A chat template may end a prompt with this many tokens that it leaves out of the next turn, such as "<think>".
_TEMPLATE_TAIL = 8


@dataclass
class _HeldStates:
    slot: int
    state: int
    marks: dict[int, Mark] = field(default_factory=dict)  # by entry
    marked: int = 0  # the furthest position that had a mark
    latest: bytes | None = None  # the key of the last snapshot inside the answer

    @property
    def states(self) -> list[int]:
        return [self.state, *(mark.state for mark in self.marks.values())]


class Snapshots:
    def __init__(self, pool: PageAllocator, plan: CachePlan) -> None:
        self._pool, self._plan = pool, plan
        self._stride = -(-plan.step_tokens // plan.page_size) * plan.page_size
        self._held: dict[Request, _HeldStates] = {}

    @property
    def free(self) -> int:
        """The states that a new request can have. Any that is marked for a snapshot is given up to one."""
        return self._pool.capacity - len(self._held)

    def longest(self, keys: list[bytes]) -> int:
        """Counts how many of these pages the furthest snapshot covers."""
        return next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._pool), 0)

    def admit(self, request: Request, hit: int, branch: int, output: SchedulerOutput) -> tuple[int, int]:
        """Returns the request's state, and the snapshot after `hit` pages, which can be the same.

        The target's K/V were found for `branch` pages: prompts branch there, so it is worth a snapshot.
        """
        assert request.slot is not None
        snapshot = SCRATCH_PAGE
        if hit:
            (snapshot,) = self._pool.share([request.page_keys[hit - 1]])
            self._pool.give_back([snapshot])  # it is now the last to be evicted
        if not self._pool.free:
            held = next(held for held in reversed(self._held.values()) if held.marks)
            entry, mark = held.marks.popitem()
            output.marks[held.slot, entry] = Mark(0, SCRATCH_PAGE)
            self._pool.give_back([mark.state])
        held = self._held[request] = _HeldStates(request.slot, self._pool.take(1)[0])
        if request.shares_pages(self._plan.prefix_caching):
            size, length = self._plan.page_size, self._plan.cacheable(request.length, len(request.prompt))
            branch = min(branch, length // size)
            for pages in dict.fromkeys(((length - 1) // size, (length - _TEMPLATE_TAIL) // size, branch)):
                if pages > hit and self._pool.free:
                    self._mark(held, pages * size, output)
            self.look_ahead(request, request.length - 1, request.length + self._plan.step_tokens, output)
        return held.state, snapshot

    def look_ahead(self, request: Request, after: int, until: int, output: SchedulerOutput) -> None:
        """Marks the answer between two positions. The device's length must not be above `after`."""
        held = self._held[request]
        first = (max(after, held.marked) // self._stride + 1) * self._stride
        last = self._plan.cacheable(min(until, request.max_length), len(request.prompt))
        for position in range(first, last + 1, self._stride):
            # Unlike a prompt's, most of these are soon replaced: they do not evict the newest snapshots.
            if self._snapshots_answer(request) and self._pool.free > min(self._pool.evictable, 2 * len(self._held)):
                self._mark(held, position, output)

    def held_states(self) -> list[int]:
        return [state for held in self._held.values() for state in held.states]

    def _snapshots_answer(self, request: Request) -> bool:
        return self._plan.prefix_caching and request.uses_prefix_cache

    def _mark(self, held: _HeldStates, position: int, output: SchedulerOutput) -> None:
        entry = next((entry for entry in range(MARKS) if entry not in held.marks), None)
        if entry is not None:
            held.marks[entry] = output.marks[held.slot, entry] = Mark(position, *self._pool.take(1))
            held.marked = max(held.marked, position)

    def collect(self, request: Request, cached: int) -> None:
        """Publishes the snapshots that the request has passed."""
        held = self._held[request]
        for entry, (position, state) in sorted(held.marks.items(), key=lambda item: item[1]):
            if position > cached:
                break
            del held.marks[entry]
            key = request.page_keys[position // self._plan.page_size - 1]
            if self._pool.publish(state, key) and position >= len(request.prompt):
                if held.latest is not None:
                    self._pool.forget(held.latest)
                held.latest = key
            self._pool.give_back([state])

    def release(self, request: Request) -> None:
        self._pool.give_back(self._held.pop(request).states)
