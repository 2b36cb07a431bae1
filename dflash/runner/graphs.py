"""CUDA graphs, each captured when it is first needed, and the batch buckets that keep their number small."""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash.runner.transfer import OutgoingResult, stage, upload

Inputs = Iterable[Sequence[int | None]]


def bucket_for(requests: int, max_batch: int) -> int:
    """Rounds up to 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, and at most to `max_batch` itself."""
    power = 1 << (requests - 1).bit_length()
    between = power * 3 // 4
    return min(between if power > 8 and requests <= between else power, max_batch)


def buckets(max_batch: int) -> list[int]:
    return sorted({bucket_for(requests, max_batch) for requests in range(1, max_batch + 1)})


@dataclass(frozen=True)
class CapturedGraph:
    """One pass. It has several phases only where the host has work to do between them."""

    phases: list[torch.cuda.CUDAGraph]
    inputs: list[Tensor]
    results: list[Any]  # of each phase

    def load(self, inputs: Inputs) -> None:
        for tensor, values in zip(self.inputs, inputs, strict=True):
            tensor.copy_(stage(values, tensor.device), non_blocking=True)

    def replay(self) -> OutgoingResult:
        (graph,), (result,) = self.phases, self.results
        graph.replay()
        return result

    def replay_phases(self) -> Iterator[Any]:
        """No other graph may be replayed in between: what one phase leaves for the next lies in the shared pool."""
        for graph, result in zip(self.phases, self.results, strict=True):
            graph.replay()
            yield result


class CudaGraphs:
    """All graphs share one pool of memory, so a result must be copied before the next replay."""

    def __init__(self, device: torch.device, pool_bytes: int) -> None:
        self.captured: dict[Hashable, CapturedGraph] = {}
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        # The pool starts as one block that later graphs divide. Grown graph by graph, it would hold the sum of their
        # peaks. This first graph also keeps the pool alive if a capture fails.
        self._first = torch.cuda.CUDAGraph()
        with self._capturing(self._first):
            torch.empty(max(1, pool_bytes), dtype=torch.uint8, device=device)[:1].zero_()

    def capture(self, key: Hashable, run: Callable[..., OutgoingResult], padding: Inputs) -> CapturedGraph:
        return self.capture_phases(key, lambda *inputs: (run(*inputs) for _ in range(1)), padding)

    def capture_phases(self, key: Hashable, run: Callable[..., Iterator[Any]], padding: Inputs) -> CapturedGraph:
        """Makes a graph of the work before each `yield` of `run`."""
        inputs = [upload(values, self._device) for values in padding]
        # One eager run compiles the kernels and makes the constants. On padding alone it disturbs no request.
        graphs = [torch.cuda.CUDAGraph() for _ in run(*inputs)]
        phases, results = run(*inputs), []
        for graph in graphs:
            with self._capturing(graph):
                results.append(next(phases))
        self.captured[key] = CapturedGraph(graphs, inputs, results)
        return self.captured[key]

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds one of its collectives, whoever still refers to that graph."""
        torch.cuda.synchronize(self._device)
        while self.captured:
            for graph in self.captured.popitem()[1].phases:
                graph.reset()

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph` would also empty the allocator's cache, which stalls running requests."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()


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
