"""Two yardsticks for a step: the memory-bandwidth floor, and the time of its GEMMs alone."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.mtp import MtpHead
from dflash.models.layers import Experts
from dflash.models.linear import Linear
from dflash.models.pair import Pair
from dflash.ops.experts import Matrix
from dflash.ops.quant import quant_project
from dflash.ops.quant_weight import QuantWeight

_PROBE_BYTES = {"cuda": 2 * 2**30, "cpu": 2**29}  # far larger than any cache


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """Returns the median time of `work`. On a GPU it is replayed as a CUDA graph, so launches cost nothing."""
    work()
    if device.type != "cuda":
        return statistics.median(_host_seconds(work) for _ in range(min(repeats, 3)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def _host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_bandwidth(device: torch.device) -> float:
    """Measures the memory bandwidth in bytes a second, by a sum over a large buffer."""
    probe = torch.rand(_PROBE_BYTES[device.type] // 4, device=device)
    return probe.nbytes / seconds_of(probe.sum, device)


def step_weights(pair: Pair) -> list[Matrix]:
    """Lists the matrices that every row meets: the target's layers, the drafter, and an output head for each.

    The drafter's K and V weights count twice, for its block and for the new context.
    """
    weights = [*_matrices(pair.target.layers), *pair.target.head.matrices()]
    if isinstance(drafter := pair.drafter, Drafter):
        weights += [*_matrices(drafter, skip=drafter.embed_tokens), drafter.context_projection()[0]]
        if not drafter.lm_head:
            weights += pair.target.head.matrices()
    return weights


def mtp_weights(pair: Pair) -> list[Matrix]:
    """Lists the matrices of one pass of an MTP head, with the experts of one row. A step has a pass for each depth."""
    if not isinstance(head := pair.drafter, MtpHead):
        return []
    experts = head.spec.stack.experts
    return [*_matrices(head), *pair.target.head.matrices(), *_first_experts(head, experts.top if experts else 0)]


def _matrices(model: nn.Module, skip: nn.Module | None = None) -> list[Matrix]:
    linears = [module for module in model.modules() if isinstance(module, Linear) and module is not skip]
    return list(dict.fromkeys(matrix for linear in linears for matrix in linear.matrices()))


def _stacks(model: nn.Module) -> list[Matrix]:
    layers = [module for module in model.modules() if isinstance(module, Experts)]
    return [stack for experts in layers for stack in (experts.gate_up_proj, experts.down_proj)]


def expert_weights(pair: Pair, touched: float) -> list[Matrix]:
    """Lists the two stacked matrices of `touched` experts, for each mixture-of-experts layer."""
    return _first_experts(pair.target, touched)


def _first_experts(model: nn.Module, touched: float) -> list[Matrix]:
    counts = [(stack, round(touched * stack.shape[1])) for stack in _stacks(model)]
    return [stack.first_rows(n) if isinstance(stack, QuantWeight) else stack.flatten(0, 1)[:n] for stack, n in counts]


def step_bytes(pair: Pair, touched: float = 0) -> float:
    """Counts the bytes of weights that a step reads, if it touches so many experts in each layer."""
    experts = sum(stack.nbytes * touched / stack.shape[0] for stack in _stacks(pair.target))
    return sum(weight.nbytes for weight in step_weights(pair)) + experts


def cache_bytes(pair: Pair, context: int, ranks: int = 1, fp8: bool = False, passes: int = 1) -> int:
    """Counts the bytes that a step reads for one request: its KV cache and its recurrent state.

    `ranks` context-parallel ranks share the target's KV cache. The drafter runs so many `passes`.
    """
    target, itemsize = pair.target.spec, pair.dtype.itemsize
    entries = target.attention_layers * context * target.kv_heads * target.head_dim // ranks
    if pair.drafter:
        spec = pair.drafter.spec
        seen = sum(min(context, mask.window or context) for mask in spec.masks)
        entries += passes * seen * spec.stack.kv_heads * spec.stack.head_dim
    state = target.delta.read_bytes(target.recurrent_layers, itemsize) if target.delta else 0
    return 2 * entries * (1 if fp8 else itemsize) + state


def products_seconds(
    pair: Pair, rows: int, touched: float = 0, repeats: int = 9, mtp_rows: Sequence[int] = ()
) -> float:
    """Times a GEMM of `rows` rows with each of `step_weights`, by the vendor's library, with nothing in between.

    A layer's `touched` experts go as one matrix, times the rows that each of them has on average. A
    quantised matrix has no such library, and takes our own GEMM. `mtp_rows` are those of each pass of an MTP head.
    """
    work = [(weight, rows) for weight in step_weights(pair)]
    work += [(weight, count) for count in mtp_rows for weight in mtp_weights(pair)]
    if touched and (experts := pair.target.spec.experts):
        work += [(weight, math.ceil(rows * experts.top / touched)) for weight in expert_weights(pair, touched)]
    sizes = {(count, weight.shape[1]) for weight, count in work}
    inputs = {size: torch.randn(size, dtype=pair.dtype, device=pair.device) for size in sizes}

    @torch.no_grad()
    def gemms() -> None:
        for weight, count in work:
            x = inputs[count, weight.shape[1]]
            if isinstance(weight, QuantWeight):
                quant_project(x, weight, None)
            else:
                F.linear(x, weight)

    return seconds_of(gemms, pair.device, repeats)
