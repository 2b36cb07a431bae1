"""Decides what runs next: who gets a slot, who is preempted, and which prompt tokens go into a pass.

The device runs one step ahead of what the host has seen. So pages are reserved for the steps in flight too, and
whatever is freed here is safe to reuse, since the device runs its work in order.
"""

import heapq
from collections import deque

from dflash.cache.plan import CachePlan
from dflash.engine.memory import Memory
from dflash.engine.state import Request
from dflash.engine.work import Chunk, Work

# With a backlog, requests start in groups of this share of the batch: a prefill pass costs much the same for one
# short prompt as for several.
_ADMISSION_GROUP = 1 / 16


class Scheduler:
    def __init__(self, plan: CachePlan, max_batch: int, max_prefill_tokens: int) -> None:
        self.plan = plan
        self.max_batch, self.max_prefill_tokens = max_batch, max_prefill_tokens
        self.memory = Memory(plan, max_prefill_tokens)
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
        self.memory.release(request)

    def preempt(self) -> None:
        """Sends the youngest running request back to the head of the queue. It resumes by prefilling its text."""
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def start_over(self, requests: list[Request]) -> None:
        """Forgets all that the pools hold, and queues these requests, of which none has a pass in flight."""
        hits, self.memory = self.memory.prefix_hit_tokens, Memory(self.plan, self.max_prefill_tokens)
        self.memory.prefix_hit_tokens = hits
        for request in requests:
            request.slot, request.capacity, request.in_flight = None, 0, 0
        self.free_slots, self.waiting, self.running = list(range(self.max_batch)), deque(requests), []

    def schedule(self) -> Work:
        work = Work(new_pages=[[] for _ in self.plan.paged])
        preemptions = self.preemptions
        for request in self.running:
            self.memory.settle(request)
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
        rows, block, memory = self.plan.rows, self.plan.block_size, self.memory
        for request in self.running:  # preemption shortens the list, from its end
            if request.unfilled or len(request.tokens) + request.in_flight >= request.cap:
                continue
            ahead = min(request.length + request.in_flight * block, request.limit)  # the device is no further
            while ahead + rows > request.capacity and not memory.grow(request, ahead + rows, work):
                self.preempt()
                if request.slot is None:
                    return
            if memory.snapshots:
                memory.snapshots.look_ahead(request, ahead, ahead + block, work)
            work.decoding.append(request)

    def _worth_admitting(self) -> bool:
        return len(self.free_slots) >= min(len(self.waiting), int(len(self.running) * _ADMISSION_GROUP))

    def _admit(self, work: Work) -> bool:
        request = self.waiting[0]
        reach = min(request.length + self.plan.block_size, request.limit) + self.plan.rows
        if not self.free_slots or not self.memory.admit(request, self.free_slots[0], reach, work):
            return False
        heapq.heappop(self.free_slots)
        self.running.append(request)
        self.waiting.popleft()
        return True

    def _schedule_chunk(self, request: Request, budget: int, work: Work) -> int:
        assert request.slot is not None
        tokens, request.unfilled = request.unfilled[:budget], request.unfilled[budget:]
        work.chunks.append(Chunk(request, request.slot, tokens, last=not request.unfilled))
        return len(tokens)
