"""The loop of an engine that has several ranks.

Each rank runs its own scheduler. Given the same calls, those decide the same, so only two numbers cross between the
hosts: a hash of the calls so far, and the first rank's word on whatever follows from time, memory or chance.
"""

import atexit
import secrets
import weakref
from collections.abc import Callable
from dataclasses import replace

from dflash.config import EngineOptions
from dflash.engine.budget import Budget
from dflash.engine.core import Core
from dflash.engine.shapes import Shape
from dflash.engine.sizing import spare_bytes
from dflash.engine.state import Request
from dflash.models.pair import Pair
from dflash.parallel.hosts import Hosts, number_of
from dflash.parallel.mesh import Mesh

_CALLS = "the engine's calls, prompts or params"


class _FirstRanksBudget(Budget):
    """Every rank times its own steps, and only the first one's conclusions count."""

    def __init__(self, shapes: tuple[Shape, ...], block_size: int, on_gpu: bool, hosts: Hosts) -> None:
        super().__init__(shapes, block_size, on_gpu)
        self._hosts = hosts

    def choose(self, bucket: int) -> Shape:
        return self.shapes[self._hosts.numbers("the batch", bucket, self.shapes.index(super().choose(bucket)))[0]]

    def likely(self, bucket: int) -> list[Shape]:
        return self._hosts.objects("the warm-up", bucket, super().likely(bucket))[0]


class LockstepCore(Core):
    def __init__(self, pair: Pair, options: EngineOptions, mesh: Mesh, spare: int, secret: int) -> None:
        super().__init__(pair, options, mesh, spare)
        self._mesh = mesh
        self._history = secret  # also tells a process's engines apart, and seeds the requests that bring no seed
        if self.runner.budget:
            on_gpu = pair.device.type == "cuda"
            self.runner.budget = _FirstRanksBudget(self.runner.shapes, self.plan.block_size, on_gpu, mesh.hosts)
        if self.runner.graphs:  # this runs before the process group's own handler, which was registered earlier
            atexit.register(_close, weakref.ref(self))

    def _note(self, *call: object) -> None:
        self._history = number_of(f"{self._history} {call}")

    def add(self, request: Request) -> None:
        params = request.params  # a caller's set has another order in each process
        stops = sorted(params.stop), sorted(request.stop_ids)
        self._note("add", request.prompt, replace(params, stop=(), stop_token_ids=()), stops)
        if params.seed is None:
            request.seed = self._history
        super().add(request)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            self._note("abort", list(self._unfinished).index(request))
        super().abort(request)

    def advance(self) -> None:
        with self._mesh.watch:
            self._mesh.hosts.numbers(_CALLS, self._history)
            super().advance()

    def warm_up(self, sampled: bool) -> None:
        with self._mesh.watch:
            self._mesh.hosts.numbers(_CALLS, (self._history, "warm_up", sampled))
            super().warm_up(sampled)

    def close(self) -> None:
        if self.runner.graphs:
            with self._mesh.watch:
                self.runner.graphs.release()

    def _restart(self) -> None:
        self._note("restart")
        super()._restart()


def _close(reference: "weakref.ref[LockstepCore]") -> None:
    if core := reference():
        core.close()


def open_in_lockstep(load: Callable[[], Pair], options: EngineOptions, mesh: Mesh) -> Core:
    """All ranks get an engine, or all get an error. Their plan is that of the rank with the least memory."""
    hosts = mesh.hosts
    hosts.numbers("the engine's options", replace(options, model="-", draft=options.draft and "-", device="auto"))
    pair = hosts.together("loading", load)
    models = [model.state_dict() for model in (pair.target, pair.drafter) if model]
    shapes = [(name, tuple(tensor.shape), tensor.dtype) for model in models for name, tensor in model.items()]
    taps = pair.drafter and (pair.drafter.spec.taps, pair.drafter.spec.block_size)
    spare = min(hosts.numbers("the models", (shapes, taps, pair.target.spec.max_positions), spare_bytes(pair.device)))
    secret = hosts.numbers("the seed", own=secrets.randbits(63))[0]
    return hosts.together("the caches", lambda: LockstepCore(pair, options, mesh, spare, secret))
