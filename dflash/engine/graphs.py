"""CUDA graphs: of the step for each batch bucket, and of prefill for each padded size."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash.engine.prefill import PassInputs, PassSize, run_pass
from dflash.engine.shapes import Shape
from dflash.engine.step import Decoder, Result
from dflash.engine.transfer import stage, upload
from dflash.sampling.sampler import Needs


def bucket_for(requests: int, max_batch: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, up to `max_batch` itself."""
    power = 1 << (requests - 1).bit_length()
    between = power * 3 // 4
    return min(between if power > 8 and requests <= between else power, max_batch)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Result

    def replay(self) -> Result:
        self.graph.replay()
        return self.result


class Graphs:
    """Captures a graph when it is first needed. All share one pool of memory, so a result must be copied
    before the next replay."""

    def __init__(self, decoder: Decoder, max_keys: int, device: torch.device) -> None:
        self._decoder, self._max_keys, self._device = decoder, max_keys, device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._steps: dict[tuple[int, Shape, Needs], _Captured] = {}
        self._prefills: dict[tuple[PassSize, Needs], _Captured] = {}

    def step(self, slots: Sequence[int | None], shape: Shape, needs: Needs) -> Callable[[], Result]:
        """Returns what runs the step."""
        key = len(slots), shape, needs
        if key not in self._steps:
            run = partial(self._decoder.step, shape=shape, needs=needs, max_keys=self._max_keys)
            self._steps[key] = self._capture(run, [[self._decoder.table.dummy_slot] * len(slots)])
        return self._load(self._steps[key], [slots])

    def prefill(self, inputs: PassInputs, needs: Needs) -> Callable[[], Result]:
        """Returns what runs the pass."""
        key = inputs.size, needs
        if key not in self._prefills:
            run = partial(run_pass, self._decoder, needs, self._max_keys)
            self._prefills[key] = self._capture(run, PassInputs.of([], inputs.size, self._decoder.table.dummy_slot))
        return self._load(self._prefills[key], inputs)

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds one of its collectives, whoever still refers to that graph."""
        torch.cuda.synchronize(self._device)
        for graphs in (self._steps, self._prefills):
            while graphs:
                graphs.popitem()[1].graph.reset()

    def _load(self, captured: _Captured, values: Iterable[Sequence[int | None]]) -> Callable[[], Result]:
        for tensor, own in zip(captured.inputs, values, strict=True):
            tensor.copy_(stage(own, self._device), non_blocking=True)
        return captured.replay

    def _capture(self, run: Callable[..., Result], padding: Iterable[Sequence[int]]) -> _Captured:
        inputs = [upload(values, self._device) for values in padding]
        # One eager run compiles the kernels and makes the constants. On padding alone it disturbs no request.
        run(*inputs)
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which stalls running requests.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = run(*inputs)
            finally:
                graph.capture_end()
        return _Captured(graph, inputs, result)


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
