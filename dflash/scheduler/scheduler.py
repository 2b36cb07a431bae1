"""The scheduler: continuous batching with chunked prefill and preemption.

The device runs one step ahead of what the host has seen. So pages are reserved for the steps in flight too, and
whatever is freed here is safe to reuse, since the device runs its work in order.
"""

import heapq
import math
from collections import OrderedDict

from dflash.cache.plan import CachePlan
from dflash.request import FinishReason, TokenLogprobs
from dflash.scheduler.fair_share import next_turn
from dflash.scheduler.kv_cache_manager import KVCacheManager
from dflash.scheduler.output import Chunk, SchedulerOutput
from dflash.scheduler.prefill_budget import PrefillBudget
from dflash.scheduler.request import Failure, NewTokens, Request

# With a backlog, requests start in groups of this share of the batch: a prefill pass costs much the same for one
# short prompt as for several.
_ADMISSION_GROUP = 1 / 16


class Scheduler:
    """Each unfinished request is running, waiting or parked. `fair_share` says which waiting one is next."""

    def __init__(self, plan: CachePlan, max_batch: int, max_prefill_tokens: int, break_even: float = math.inf) -> None:
        """`break_even` is the position at which a token's attention takes as long as its GEMMs."""
        self.break_even = break_even
        self.plan = plan
        self.max_batch, self.max_prefill_tokens = max_batch, max_prefill_tokens
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self.unfinished: dict[Request, None] = {}  # in the order of their arrival
        self.reset()

    def reset(self) -> None:
        """Forgets all that the device holds, which after an interrupt is unknown. The requests resume by prefill."""
        self.unfinished = {request: None for request in self.unfinished if not request.is_finished}
        for request in self.unfinished:
            request.roll_back()
        self.kv_cache = KVCacheManager(self.plan, self.max_prefill_tokens)
        self.free_slots = list(range(self.max_batch))  # a heap; `max_batch` itself is the dummy slot
        self.running: list[Request] = []  # oldest first
        self.waiting = OrderedDict.fromkeys(request for request in self.unfinished if not request.is_paused)
        self.parked = {request for request in self.unfinished if request.is_paused}  # paused, and without a slot
        self._lacks_pages: Request | None = None  # the last request that the caches had no room for

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or not all(request.is_paused for request in self.running)

    def add(self, request: Request, seed: int | None = None) -> None:
        if request not in self.unfinished and not request.is_finished:
            request.seed = request.seed if seed is None else seed
            self.unfinished[request] = None
            self.waiting[request] = None

    def allow_steps(self, request: Request, steps: int) -> None:
        """Lets a stream go on until it has run so many steps in all."""
        request.step_allowance = steps
        if request in self.parked and not request.is_paused:
            self.parked.remove(request)
            self._queue_first(request)

    def finish(self, request: Request, reason: FinishReason, failure: Failure | None = None) -> None:
        """Ends a request from outside, unless it has ended."""
        if request in self.unfinished and not request.is_finished:
            _announce(request)
            request.progress = request.progress._replace(finish_reason=reason, failure=failure)
            self._remove(request)

    def update(self, request: Request, new: NewTokens) -> None:
        """Takes in what a pass gave a request, which may since have ended or lost its slot."""
        request.in_flight -= 1
        if request.progress.finish_reason is None:
            _announce(request)
            request.extend(new)
            if request.progress.finish_reason is not None:
                self._remove(request)

    def score_prompt(self, chunk: Chunk, logprobs: list[TokenLogprobs]) -> None:
        """Takes in a chunk's prompt logprobs. A prefill that was preempted begins again, and so do they."""
        chunk.request.prompt_logprobs[chunk.start :] = logprobs

    def preempt(self) -> None:
        """Sends the youngest running request back to the head of the queue. It resumes by prefilling its text."""
        self._evict(self.running[-1])

    def schedule(self) -> SchedulerOutput:
        for request in self.running:
            if request.length - request.unfilled >= request.settle_at:
                self.kv_cache.settle(request)
        is_owed_a_slot = bool(self.waiting) and self._make_room()
        output, preemptions = SchedulerOutput(), self.preemptions
        self._schedule_decodes(output)
        if self.waiting or len(output.decodes) < len(self.running):
            is_worth_it = is_owed_a_slot or self._worth_admitting()
            self._schedule_prefills(output, may_admit=self.preemptions == preemptions and is_worth_it)
        if self.waiting and len(output.decodes) < len(self.running):
            self._park_paused()
        for request in output.decodes:
            request.in_flight += 1
        for chunk in output.chunks:
            if chunk.gives_token:
                chunk.request.in_flight += 1
        return output

    def check_invariants(self) -> None:
        placed = [*self.running, *self.waiting, *self.parked]
        assert len(placed) == len(self.unfinished), "a request is in two places, or in none"
        assert set(placed) == self.unfinished.keys(), "a request is lost"
        slots = [request.slot for request in self.running]
        assert len(slots) + len(self.free_slots) == self.max_batch, "a slot has two owners, or none"
        assert {*slots, *self.free_slots} == set(range(self.max_batch)), "a slot is lost"
        assert self.kv_cache.held.keys() == set(self.running), "pages are held by a request that does not run"
        assert all(request.is_paused for request in self.parked), "a parked request could run"
        for request in placed:
            assert not request.is_finished, "a finished request is still scheduled"
            assert len(request.tokens) == request.progress.tokens < request.max_tokens, "a step was half taken in"
            assert len(request.tokens) == min(1, len(request.tokens)) + sum(request.emitted), "emitted is wrong"
            assert request.length == len(request.prompt) + sum(request.emitted), "a request's length is wrong"
        self.kv_cache.check_invariants()

    def _schedule_decodes(self, output: SchedulerOutput) -> None:
        rows, most, kv_cache = self.plan.step_rows, self.plan.step_tokens, self.kv_cache
        for request in list(self.running):
            if request.slot is None or request.unfilled:
                continue
            if request.step_allowance is not None and request.is_paused:  # only a stream pays for the call
                continue
            if len(request.tokens) + request.in_flight >= request.max_tokens:
                continue
            ahead = request.length + request.in_flight * most  # the device is no further
            if ahead > request.max_length:
                ahead = request.max_length
            while ahead + rows > request.capacity and not kv_cache.grow(request, ahead + rows, output):
                if not self._park_paused():
                    self.preempt()
                if request.slot is None:
                    return
            if kv_cache.snapshots:
                kv_cache.snapshots.look_ahead(request, ahead, ahead + most, output)
            output.decodes.append(request)

    def _schedule_prefills(self, output: SchedulerOutput, may_admit: bool) -> None:
        budget = PrefillBudget(self.max_prefill_tokens, self.break_even, beside_decodes=bool(output.decodes))
        for request in self.running:
            if request.unfilled and not budget.is_spent:
                self._schedule_chunk(request, budget, output)
        while may_admit and not budget.is_spent and self.free_slots and self.waiting:
            following = next_turn(self.waiting, self.running, self.plan).request
            if following is None or not self._admit(following, output):
                break
            self._schedule_chunk(following, budget, output)

    def _make_room(self) -> bool:
        """Returns whether a call holds more than its share while another waits, and preempts it if need be."""
        request, gives_way = next_turn(self.waiting, self.running, self.plan)
        if gives_way and (not self.free_slots or request is self._lacks_pages):
            self._evict(gives_way)
        return gives_way is not None

    def _worth_admitting(self) -> bool:
        return len(self.free_slots) >= min(len(self.waiting), int(len(self.running) * _ADMISSION_GROUP))

    def _admit(self, request: Request, output: SchedulerOutput) -> bool:
        if request.in_flight:  # a preempted request's prefill must include the tokens in flight
            return False
        reach = min(request.length + self.plan.step_tokens, request.max_length) + self.plan.step_rows
        admission = self.kv_cache.admit(request, self.free_slots[0], reach, output)
        self._lacks_pages = request if admission is None else None
        if admission is None:
            return False
        heapq.heappop(self.free_slots)
        del self.waiting[request]
        self.running.append(request)
        output.admitted.append(admission)
        if not request.tokens:
            self.prefix_hit_tokens += admission.cached
        return True

    def _schedule_chunk(self, request: Request, budget: PrefillBudget, output: SchedulerOutput) -> None:
        assert request.slot is not None
        start = request.length - request.unfilled
        size = budget.take(start, request.unfilled)
        request.unfilled -= size
        gives_token = not request.unfilled and not request.tokens
        output.chunks.append(Chunk(request, request.slot, request.span(start, start + size), gives_token, start))

    def _park_paused(self) -> bool:
        """Takes the slots and pages of the streams that nobody reads. Returns whether there were any."""
        paused = [request for request in self.running if request.is_paused]
        for request in paused:
            self._evict(request)
        return bool(paused)

    def _evict(self, request: Request) -> None:
        self._release(request)
        self.preemptions += 1
        if request.is_paused:
            self.parked.add(request)
        else:
            self._queue_first(request)

    def _queue_first(self, request: Request) -> None:
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _remove(self, request: Request) -> None:
        if request.slot is not None:
            self._release(request)
        self.waiting.pop(request, None)
        self.parked.discard(request)
        if request is self._lacks_pages:
            self._lacks_pages = None
        del self.unfinished[request]

    def _release(self, request: Request) -> None:
        assert request.slot is not None
        self.running.remove(request)
        heapq.heappush(self.free_slots, request.slot)
        self.kv_cache.release(request)


def _announce(request: Request) -> None:
    """This comes before the news itself, so that an interrupt between the two cannot hide it."""
    if request.inbox is not None:
        request.inbox.add(request)
