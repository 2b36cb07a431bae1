"""The loop: schedule, launch, and digest the step before."""

import os
from dataclasses import dataclass

import torch

from dflash.config import EngineOptions
from dflash.engine.runner import Launch, Runner
from dflash.engine.scheduler import Scheduler
from dflash.engine.sizing import plan_for, spare_bytes
from dflash.engine.state import Request
from dflash.errors import OptionError
from dflash.models.pair import Pair


@dataclass(frozen=True)
class PoolStats:
    name: str
    bytes: int
    free_bytes: int  # all that no request holds


@dataclass(frozen=True)
class Stats:
    pools: list[PoolStats]
    free_slots: int
    running: int
    waiting: int
    preemptions: int
    prefix_hit_tokens: int


class Core:
    def __init__(self, pair: Pair, options: EngineOptions) -> None:
        self.pair = pair
        draft = pair.drafter.spec if pair.drafter else None
        self.plan = plan_for(pair.target.spec, draft, options, pair.dtype, spare_bytes(pair.device))
        needed = sum(pool.pages * pool.page_bytes for pool in self.plan.pools)
        if needed > (memory := _memory_of(pair.device)):
            raise OptionError(
                f"the caches would take {needed:,} bytes, and {pair.device} has {memory:,}; "
                "lower max_bytes or max_seq_len"
            )
        self.runner = Runner(pair, self.plan, options.max_batch)
        self.scheduler = Scheduler(self.plan, options.max_batch, options.max_prefill_tokens)
        self._in_flight: list[Launch] = []

    def advance(self) -> None:
        """Launches the next step, and takes in the one before while the device works."""
        try:
            earlier, self._in_flight = self._in_flight, self.runner.launch(self.scheduler.schedule())
            for launch in self._in_flight:
                for request in filter(None, launch.requests):
                    request.in_flight += 1
            for launch in earlier:
                self._digest(launch)
        except BaseException:
            self._restart()
            raise

    def _digest(self, launch: Launch) -> None:
        for request, tokens, nonfinite_draft in launch.outcomes():
            request.in_flight -= 1
            if request.finish_reason is None:
                request.nonfinite_drafts += nonfinite_draft
                request.extend(tokens)
                if request.finish_reason is not None:
                    self.scheduler.remove(request)

    def _restart(self) -> None:
        """After an interrupt the device's state is unknown. The host's is whole, so the requests resume from it."""
        self._in_flight = []
        while self.scheduler.running:
            self.scheduler.preempt()
        for request in list(self.scheduler.waiting):
            request.in_flight = 0
            if request.finish_reason is not None:
                self.scheduler.remove(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "abort"
            self.scheduler.remove(request)

    def stats(self) -> Stats:
        scheduler = self.scheduler
        pools = [
            PoolStats(pool.shape.name, pool.pages * pool.page_bytes, (allocator.free + 1) * pool.page_bytes)
            for pool, allocator in zip(self.plan.pools, scheduler.allocators, strict=True)
        ]
        running, waiting = len(scheduler.running), len(scheduler.waiting)
        return Stats(pools, len(scheduler.free_slots), running, waiting, scheduler.preemptions, prefix_hit_tokens=0)


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62
