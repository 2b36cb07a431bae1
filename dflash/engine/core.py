"""The engine's loop: schedule, launch, and process the step before."""

import logging
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dflash.engine.inputs import InputProcessor
from dflash.engine.turns import Turns
from dflash.errors import DFlashError
from dflash.models.pair import Pair
from dflash.parallel.mesh import Mesh
from dflash.request import SamplingNeeds
from dflash.runner.memory import MemoryPlan
from dflash.runner.pending import Contained, PendingStep
from dflash.runner.runner import ModelRunner
from dflash.scheduler.request import Failure, Request
from dflash.scheduler.scheduler import Scheduler
from dflash.speculation.policy import SpeculationPolicy

logger = logging.getLogger("dflash")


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


class Add(NamedTuple):
    request: Request


class Abort(NamedTuple):
    request: Request


class AllowSteps(NamedTuple):
    request: Request
    steps: int


Command = Add | Abort | AllowSteps


class EngineCore:
    """Anyone can append to `commands` at any time, even a finalizer in the middle of a step: they are carried out
    between steps. Every method must run inside one of the `turns`."""

    def __init__(self, pair: Pair, memory: MemoryPlan, mesh: Mesh, policy: SpeculationPolicy) -> None:
        self.pair, self.memory, self.config, self.plan = pair, memory, memory.config, memory.cache
        options = self.config.options
        self.runner = ModelRunner(pair, self.config, self.plan, mesh, policy, memory.graph_bytes)
        self.scheduler = Scheduler(self.plan, options.max_batch, options.max_prefill_tokens, self.config.break_even)
        self.inputs = InputProcessor(pair.tokenizer, self.config.target.vocab_size, self.plan.max_seq_len)
        self.commands: deque[Command] = deque()
        self.turns = Turns()
        self._pending: list[PendingStep] = []
        self._closed = False
        self._interrupted = False  # true while the state is changing, and so after an interrupt

    @property
    def has_work(self) -> bool:
        return bool(self.commands or self._pending or self._interrupted) or self.scheduler.has_work

    def step(self, contained: Contained = (torch.OutOfMemoryError,)) -> None:
        """Runs the loop once. An exception that is not `contained` counts as an interrupt: no request is lost."""
        self.catch_up()
        try:
            self._step(contained)
        except contained as error:  # outside any one pass, so the device's state is unknown
            self._fail_the_batch(error)

    def _step(self, contained: Contained) -> None:
        self._interrupted = True
        output = self.scheduler.schedule()
        launched = self.runner.launch(output, contained, self._pending)
        for pending in self._pending:  # the device works on the new step meanwhile
            if pending.scored:
                for chunk, logprobs in pending.prompt_logprobs():
                    self.scheduler.score_prompt(chunk, logprobs)
            for request, new in self.runner.wait_for(pending):
                self.scheduler.update(request, new)
        self._pending = launched.pending
        for failed in launched.failed:
            self._fail(failed.requests, failed.error)
        self._interrupted = False

    def catch_up(self) -> None:
        """Carries out the commands so far."""
        if self._closed:
            raise DFlashError("the engine is closed")
        self._recover()
        self._interrupted = True
        for _ in range(len(self.commands)):
            self._apply(self.commands[0])  # doing it again after an interrupt is harmless
            self.commands.popleft()
        self._interrupted = False

    def _recover(self) -> None:
        """After an interrupt the device's state is unknown. The host's is whole, so the requests resume from it."""
        if self._interrupted:
            self._pending = []
            self.scheduler.reset()
            self._interrupted = False

    def _apply(self, command: Command) -> None:
        match command:
            case Add(request):
                self.scheduler.add(request)
            case Abort(request):
                self.scheduler.finish(request, "abort")
            case AllowSteps(request, steps):
                self.scheduler.allow_steps(request, steps)

    def _fail_the_batch(self, error: Exception) -> None:
        """With nothing running, the head of the queue fails, so that the same error cannot repeat for ever."""
        batch = list(self.scheduler.running) or list(self.scheduler.unfinished)[:1]
        self._recover()
        self._interrupted = True
        self._fail(batch, error)
        self._interrupted = False

    def _fail(self, requests: list[Request], error: Exception) -> None:
        self.runner.check_device()
        if isinstance(error, torch.OutOfMemoryError):
            failure = Failure("out_of_memory", "the device ran out of memory; free some, or lower max_bytes")
            logger.warning("%s (%d requests failed)", failure.message, len(requests))
        else:
            failure = Failure("internal", f"a step raised {type(error).__name__}", error)
            logger.error("%s (%d requests failed)", failure.message, len(requests), exc_info=error)
        for request in requests:
            self.scheduler.finish(request, "error", failure)

    def warm_up(self, needs: SamplingNeeds) -> None:
        self.runner.warm_up(needs)

    def current_stats(self) -> Stats:
        self.catch_up()
        return self.stats()

    def stats(self) -> Stats:
        scheduler = self.scheduler
        pools = [
            PoolStats(pool.name, pool.bytes, (scheduler.kv_cache.free_pages(pool.group) + 1) * pool.page_bytes)
            for pool in self.plan.pools
        ]
        return Stats(
            pools=pools,
            free_slots=len(scheduler.free_slots),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.parked),
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
        )

    def check_invariants(self) -> None:
        self.catch_up()
        self.scheduler.check_invariants()
        self.runner.check_invariants(self.scheduler.kv_cache)

    def close(self) -> None:
        self._closed = True
