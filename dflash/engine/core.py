"""The loop: schedule, launch, and digest the step before."""

from dataclasses import dataclass

from dflash.config import EngineOptions
from dflash.engine.launch import Launch
from dflash.engine.runner import Runner
from dflash.engine.scheduler import Scheduler
from dflash.engine.sizing import free_bytes, plan_for, spare_bytes
from dflash.engine.state import Request
from dflash.errors import OptionError
from dflash.models.pair import Pair, check_placement
from dflash.parallel.mesh import SINGLE, Mesh


@dataclass(frozen=True)
class PoolStats:
    name: str
    bytes: int
    free_bytes: int  # all that no request holds, cached prefixes included


@dataclass(frozen=True)
class Stats:
    pools: list[PoolStats]
    free_slots: int
    running: int
    waiting: int
    preemptions: int
    prefix_hit_tokens: int


class Core:
    def __init__(self, pair: Pair, options: EngineOptions, mesh: Mesh = SINGLE, spare: int | None = None) -> None:
        self.pair = pair
        check_placement(options, pair.dtype, pair.device)
        draft = pair.drafter.spec if pair.drafter else None
        spare = spare_bytes(pair.device) if spare is None else spare
        self.plan = plan_for(pair.target.spec, draft, options, pair.dtype, spare)
        if self.plan.bytes > (memory := free_bytes(pair.device)):
            raise OptionError(
                f"the caches would take {self.plan.bytes:,} bytes, and {pair.device} has {memory:,}; "
                "lower max_bytes or max_seq_len"
            )
        self.runner = Runner(pair, self.plan, options, mesh)
        self.scheduler = Scheduler(self.plan, options.max_batch, options.max_prefill_tokens)
        self._in_flight: list[Launch] = []
        self._unfinished: dict[Request, None] = {}  # in the order of their arrival

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self.scheduler.add(request)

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
        self.runner.learn_from(launch)
        for request, tokens, nonfinite_draft, logprobs in launch.outcomes():
            request.in_flight -= 1
            if request.finish_reason is None:
                request.nonfinite_drafts += nonfinite_draft
                request.extend(tokens, launch.shape.rows - 1, logprobs)
                if request.finish_reason is not None:
                    self._remove(request)

    def _remove(self, request: Request) -> None:
        del self._unfinished[request]
        self.scheduler.remove(request)

    def _restart(self) -> None:
        """After an interrupt the device's state is unknown. The host's is whole, so the requests resume from it."""
        self._in_flight = []
        self._unfinished = {request: None for request in self._unfinished if request.finish_reason is None}
        self.scheduler.start_over(list(self._unfinished))

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "abort"
            self._remove(request)

    def warm_up(self, sampled: bool) -> None:
        self.runner.warm_up(sampled)

    def close(self) -> None:
        """Releases what dropping the core would not."""

    def stats(self) -> Stats:
        scheduler, memory = self.scheduler, self.scheduler.memory
        free = [allocator.free for allocator in memory.allocators]
        if memory.snapshots:
            free[-1] = memory.snapshots.free
        pools = [
            PoolStats(pool.name, pool.bytes, (pages + 1) * pool.page_bytes)
            for pool, pages in zip(self.plan.pools, free, strict=True)
        ]
        counts = len(scheduler.free_slots), len(scheduler.running), len(scheduler.waiting)
        return Stats(pools, *counts, scheduler.preemptions, memory.prefix_hit_tokens)
