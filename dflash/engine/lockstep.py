"""The loop of an engine that has several ranks.

Each rank runs its own scheduler. Given the same commands, those decide the same, so only two numbers cross between the
hosts: a hash of the commands so far, and the first rank's word on whatever follows from time, memory or chance.

Under `Engine`, every rank makes the same calls. Under `AsyncEngine`, calls come at any time, so only the first rank
takes them, and it broadcasts its commands.
"""

import atexit
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from dflash.engine.core import Abort, Add, AllowSteps, Command, EngineCore
from dflash.engine.inputs import Encoded
from dflash.models.pair import Pair
from dflash.parallel.hosts import Hosts, number_of
from dflash.parallel.mesh import Mesh
from dflash.request import SamplingNeeds
from dflash.runner.memory import MemoryPlan
from dflash.runner.pending import Contained
from dflash.scheduler.request import Request
from dflash.speculation.policy import Load, SpeculationPolicy
from dflash.speculation.shapes import StepShape

_CALLS = "the engine's calls, prompts or params"


class FirstRanksPolicy:
    """Every rank times its own steps, and only the first one's conclusions count."""

    def __init__(self, own: SpeculationPolicy, shapes: tuple[StepShape, ...], hosts: Hosts) -> None:
        self.own, self._shapes, self._hosts = own, shapes, hosts

    def choose(self, load: Load) -> StepShape:
        own = self._shapes.index(self.own.choose(load))
        return self._shapes[self._hosts.numbers("the batch", load.bucket, own)[0]]

    def likely(self, load: Load) -> list[StepShape]:
        return self._hosts.objects("the warm-up", load.bucket, self.own.likely(load))[0]

    def record_time(self, load: Load, shape: StepShape, seconds: float) -> None:
        self.own.record_time(load, shape, seconds)

    def record_acceptance(self, shape: StepShape, counts: np.ndarray, paths: np.ndarray) -> None:
        self.own.record_acceptance(shape, counts, paths)


class LockstepCore(EngineCore):
    def __init__(self, pair: Pair, memory: MemoryPlan, mesh: Mesh, policy: SpeculationPolicy, secret: int) -> None:
        super().__init__(pair, memory, mesh, FirstRanksPolicy(policy, memory.config.shapes, mesh.hosts))
        self.is_first_rank = mesh.replica.rank == 0
        self._mesh = mesh
        self._history = secret  # also tells a process's engines apart, and seeds the requests that bring no seed
        # A request's id may differ between the ranks, so they name it by the hash at its arrival.
        self._names: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()
        self._by_first_ranks_id: weakref.WeakValueDictionary[int, Request] = weakref.WeakValueDictionary()
        if self.runner.graphs:  # this runs before the process group's own handler, which was registered earlier
            atexit.register(_close, weakref.ref(self))

    def step(self, contained: Contained = ()) -> None:
        """No exception can be contained here, because the other ranks may be waiting in a collective."""
        with self._mesh.watch:
            self.catch_up()
            self._mesh.hosts.numbers(_CALLS, self._history)
            self._step(contained=())

    def broadcast(self, commands: list[Command], closing: bool) -> tuple[list[Command], bool]:
        """Gives every rank the first one's commands, and whether that one is closing."""
        hosts = self._mesh.hosts
        if not hosts.numbers("the commands", own=int(bool(commands or closing)))[0]:
            return [], False
        messages, closing = hosts.objects("the commands", None, (list(map(_message, commands)), closing))[0]
        if self.is_first_rank:
            return commands, closing
        return [command for message in messages if (command := self._command(*message))], closing

    def _command(self, kind: type[Command], request_id: int, details: Any) -> Command | None:
        """Rebuilds one of the first rank's commands. Its request may have ended and be gone."""
        if kind is Add:
            prompt, params, needs, step_allowance, origin = details
            added = self._by_first_ranks_id[request_id] = self.inputs.requests_for(prompt, [params])[0]
            added.needs, added.step_allowance, added.origin = needs, step_allowance, origin
            return Add(added)
        if (request := self._by_first_ranks_id.get(request_id)) is None:
            return None
        return Abort(request) if kind is Abort else AllowSteps(request, details)

    def _apply(self, command: Command) -> None:
        request = command.request
        if request.is_finished:
            return
        if isinstance(command, Add):
            params = request.params  # a caller's set has another order in each process
            stops = sorted(params.stop), sorted(request.stop_ids)
            plain = replace(params.without_grammar(), stop=(), stop_token_ids=())
            self._note("add", request.prompt, plain, stops, request.needs)
            self._names[request] = self._history
            self.scheduler.add(request, self._history if params.seed is None else None)
        else:
            self._note(type(command).__name__, self._names.get(request), *command[1:])
            super()._apply(command)

    def _recover(self) -> None:
        if self._interrupted:
            self._note("restart")
        super()._recover()

    def _note(self, *call: object) -> None:
        self._history = number_of(f"{self._history} {call}")

    def warm_up(self, needs: SamplingNeeds) -> None:
        with self._mesh.watch:
            self.catch_up()
            self._mesh.hosts.numbers(_CALLS, (self._history, "warm_up", needs))
            super().warm_up(needs)

    def close(self) -> None:
        super().close()
        if self.runner.graphs:
            with self._mesh.watch:
                self.runner.graphs.release()


def _message(command: Command) -> tuple[type[Command], int, Any]:
    request = command.request
    if isinstance(command, Add):
        prompt = Encoded(request.prompt, shown=request.shown)  # what is shown can complete a stop string
        params = request.params.without_grammar()  # the first rank's choices hold, so only it needs masks
        return Add, request.id, (prompt, params, request.needs, request.step_allowance, request.origin)
    return type(command), request.id, command.steps if isinstance(command, AllowSteps) else None


def _close(reference: "weakref.ref[LockstepCore]") -> None:
    if core := reference():
        core.close()
