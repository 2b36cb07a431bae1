"""Two yardsticks for a step: the time to read its bytes, and the time of its matrix products alone."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.models.layers import Linear
from dflash.models.pair import Pair

_PROBE_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}  # far larger than any cache


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """The median time of `work` on the device. On a GPU it is replayed as a graph, so launches cost nothing."""
    work()
    if device.type != "cuda":
        return statistics.median(_host_seconds(work) for _ in range(min(repeats, 3)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1e3


def _host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, from a sum over a large buffer."""
    probe = torch.rand(_PROBE_BYTES[device.type] // 4, device=device)
    return probe.nbytes / seconds_of(probe.sum, device)


def step_weights(pair: Pair) -> list[Tensor]:
    """The matrices that a step reads: the target's layers, the drafter, and the output head once for each.

    The drafter's K and V weights count twice, for its block and for the new context.
    """
    weights = [pair.drafter.context_projection()[0]] if pair.drafter else []
    for model in filter(None, (pair.drafter, pair.target.layers)):
        weights += [module.weight for module in model.modules() if isinstance(module, Linear)]
        weights.append(pair.target.head_weight)
    return weights


def kv_bytes_per_token(pair: Pair) -> int:
    stacks = [pair.target.spec, pair.drafter.spec.stack] if pair.drafter else [pair.target.spec]
    return sum(2 * stack.layers * stack.kv_heads * stack.head_dim for stack in stacks) * pair.dtype.itemsize


def products_seconds(pair: Pair, rows: int) -> float:
    """Each of `step_weights` times `rows` rows, by the vendor's library, with nothing in between."""
    weights = step_weights(pair)
    inputs = {w.shape[1]: torch.randn(rows, w.shape[1], dtype=w.dtype, device=w.device) for w in weights}

    def products() -> None:
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)

    return seconds_of(products, pair.device)
