"""Batch buckets, and a CUDA graph of the step for each."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash.engine.shapes import Shape
from dflash.engine.step import Result
from dflash.sampling.sampler import Needs


def bucket_for(requests: int, max_batch: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, up to `max_batch` itself."""
    power = 1 << (requests - 1).bit_length()
    between = power * 3 // 4
    return min(between if power > 8 and requests <= between else power, max_batch)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    slots: Tensor
    result: Result

    def replay(self) -> Result:
        self.graph.replay()
        return self.result


class StepGraphs:
    """Captures a graph when it is first needed. All share one pool of memory, so a result must be copied
    before the next replay."""

    def __init__(self, step: Callable[[Tensor, Shape, Needs], Result], dummy_slot: int, device: torch.device) -> None:
        self._step, self._dummy_slot, self._device = step, dummy_slot, device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[tuple[int, Shape, Needs], _Captured] = {}

    def prepare(self, slots: Tensor, shape: Shape, needs: Needs) -> Callable[[], Result]:
        """Returns what runs the step. `slots` is in pinned host memory."""
        key = len(slots), shape, needs
        if key not in self._captured:
            self._captured[key] = self._capture(*key)
        captured = self._captured[key]
        captured.slots.copy_(slots, non_blocking=True)
        return captured.replay

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds one of its collectives, whoever still refers to that graph."""
        torch.cuda.synchronize(self._device)
        while self._captured:
            self._captured.popitem()[1].graph.reset()

    def _capture(self, size: int, shape: Shape, needs: Needs) -> _Captured:
        slots = torch.full((size,), self._dummy_slot, device=self._device)
        # One eager run compiles the kernels and makes the constants. On the dummy slot it disturbs no request.
        self._step(slots, shape, needs)
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which stalls running requests.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = self._step(slots, shape, needs)
            finally:
                graph.capture_end()
        return _Captured(graph, slots, result)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying another engine's graph would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
