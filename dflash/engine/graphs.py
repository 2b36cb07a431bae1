"""Batch buckets, and a CUDA graph of the step for each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def bucket_for(requests: int, max_batch: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, up to `max_batch` itself."""
    power = 1 << (requests - 1).bit_length()
    between = power * 3 // 4
    return min(between if power > 8 and requests <= between else power, max_batch)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    slots: Tensor
    result: Tensor


class StepGraphs:
    """Captures a graph when its bucket is first needed. All share one pool of memory, so a result must be copied
    before the next replay."""

    def __init__(self, step: Callable[[Tensor, bool], Tensor], dummy_slot: int, device: torch.device) -> None:
        self._step, self._dummy_slot, self._device = step, dummy_slot, device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[tuple[int, bool], _Captured] = {}

    def __call__(self, slots: Tensor, sampled: bool) -> Tensor:
        """`slots` is in pinned host memory."""
        key = len(slots), sampled
        if key not in self._captured:
            self._captured[key] = self._capture(*key)
        captured = self._captured[key]
        captured.slots.copy_(slots, non_blocking=True)
        captured.graph.replay()
        return captured.result

    def _capture(self, size: int, sampled: bool) -> _Captured:
        slots = torch.full((size,), self._dummy_slot, device=self._device)
        # One eager run compiles the kernels and makes the constants. On the dummy slot it disturbs no request.
        self._step(slots, sampled)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = self._step(slots, sampled)
        return _Captured(graph, slots, result)
