"""Decides what runs next: who gets a slot, which pages they hold, and which prompt tokens go into a pass.

The device runs one step ahead of what the host has seen. So pages are reserved for the steps in flight too, and
whatever is freed here is safe to reuse, since the device runs its work in order.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dflash.cache.pages import PageAllocator
from dflash.cache.plan import CachePlan
from dflash.engine.state import Request

# With a backlog, requests start in groups of this share of the batch: a prefill pass costs much the same for one
# short prompt as for several.
_ADMISSION_GROUP = 1 / 16


class Chunk(NamedTuple):
    request: Request
    slot: int
    tokens: list[int]
    last: bool


@dataclass
class Work:
    """One step's orders for the device."""

    admitted: list[Request] = field(default_factory=list)
    new_pages: list[list[tuple[int, int, int]]] = field(default_factory=list)  # for each pool: slot, index, page
    decoding: list[Request] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    def __init__(self, plan: CachePlan, max_batch: int, max_prefill_tokens: int) -> None:
        self.plan = plan
        self.max_prefill_tokens = max_prefill_tokens
        self.allocators = [PageAllocator(pool.pages) for pool in plan.pools]
        self.free_slots = list(range(max_batch))  # a heap; `max_batch` itself is the dummy slot
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.slot is None:
            self.waiting.remove(request)
            return
        self.running.remove(request)
        heapq.heappush(self.free_slots, request.slot)
        for allocator, pages in zip(self.allocators, request.pages, strict=True):
            allocator.give_back(pages)
        request.slot, request.pages, request.capacity = None, [], 0

    def preempt(self) -> None:
        """Sends the youngest running request back to the head of the queue. It resumes by prefilling its text."""
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def schedule(self) -> Work:
        work = Work(new_pages=[[] for _ in self.allocators])
        preemptions = self.preemptions
        self._schedule_decoding(work)
        budget = self.max_prefill_tokens
        for request in self.running:
            if request.unfilled and budget:
                budget -= self._schedule_chunk(request, budget, work)
        # A request that was just preempted may have tokens in flight, which its next prefill has to include.
        if self.preemptions == preemptions and self._worth_admitting():
            while budget and self.waiting and self._admit(work):
                budget -= self._schedule_chunk(self.running[-1], budget, work)
        return work

    def _schedule_decoding(self, work: Work) -> None:
        rows = self.plan.rows
        for request in self.running:  # preemption shortens the list, from its end
            if request.unfilled or len(request.tokens) + request.in_flight >= request.cap:
                continue
            reach = min(request.length + request.in_flight * rows, request.limit) + rows
            while reach > request.capacity and request.slot is not None and not self._reserve(request, reach, work):
                self.preempt()
            if request.slot is not None:
                work.decoding.append(request)

    def _worth_admitting(self) -> bool:
        return len(self.free_slots) >= min(len(self.waiting), int(len(self.running) * _ADMISSION_GROUP))

    def _admit(self, work: Work) -> bool:
        request = self.waiting[0]
        reach = min(request.length + self.plan.rows, request.limit) + self.plan.rows
        if not self.free_slots or not self._has_room(self._missing_pages(request, reach)):
            return False
        self.running.append(self.waiting.popleft())
        request.slot = heapq.heappop(self.free_slots)
        request.pages = [[] for _ in self.allocators]
        request.unfilled = request.context
        work.admitted.append(request)
        return self._reserve(request, reach, work)

    def _schedule_chunk(self, request: Request, budget: int, work: Work) -> int:
        assert request.slot is not None
        tokens, request.unfilled = request.unfilled[:budget], request.unfilled[budget:]
        work.chunks.append(Chunk(request, request.slot, tokens, last=not request.unfilled))
        return len(tokens)

    def _missing_pages(self, request: Request, tokens: int) -> int:
        return -((request.capacity - tokens) // self.plan.page_size)

    def _has_room(self, pages: int) -> bool:
        return all(allocator.free >= pages for allocator in self.allocators)

    def _reserve(self, request: Request, tokens: int, work: Work) -> bool:
        assert request.slot is not None
        missing = self._missing_pages(request, tokens)
        if not self._has_room(missing):
            return False
        for allocator, held, news in zip(self.allocators, request.pages, work.new_pages, strict=True):
            for page in allocator.take(missing):
                news.append((request.slot, len(held), page))
                held.append(page)
        request.capacity += missing * self.plan.page_size
        return True
