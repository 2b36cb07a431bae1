"""Skinny GEMMs that begin to read their weights before the kernel ahead of them has ended.

Under PDL a program fills all its shared memory with weights, and only then waits for its input. So the memory stays
busy through the small kernels between two GEMMs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dflash.ops.kernels.hopper import thread_barrier
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_wait, sm_count

MOST_ROWS = 128
_TILE = 64  # outputs for each program
_SM_BYTES = 216 * 1024  # of shared memory, less what the small kernels beside a GEMM need


@gluon.jit
def _load_weights(weight, buffers, barrier, stage, first, k, pred, N: gl.constexpr, PARTS: gl.constexpr):
    for part in gl.static_range(PARTS):
        tma.async_copy_global_to_shared(
            weight, [first + part * N, k], barrier, buffers.index(stage * PARTS + part), pred
        )


@gluon.jit(do_not_specialize=["rows"])
def _gemm(
    x, weight, bias, out, rows,
    N: gl.constexpr, K: gl.constexpr, SPLITS: gl.constexpr, GATED: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """The weights are the left operand: that side must be wide. A load past an edge gives zeros."""
    BM: gl.constexpr = x.block_type.shape[0]
    BN: gl.constexpr = weight.block_type.shape[0]
    BK: gl.constexpr = weight.block_type.shape[1]
    PARTS: gl.constexpr = 2 if GATED else 1
    STAGE_BYTES: gl.constexpr = (PARTS * BN + BM) * BK * 2
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 16])
    first, split = gl.program_id(0) * BN, gl.program_id(1)
    begin = split * gl.cdiv(K, BK) // SPLITS
    steps = (split + 1) * gl.cdiv(K, BK) // SPLITS - begin
    weights = gl.allocate_shared_memory(weight.dtype, [STAGES * PARTS, BN, BK], weight.layout)
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, BM, BK], x.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
    fence_async_shared()
    for stage in gl.static_range(STAGES):
        mbarrier.expect(loaded.index(stage), STAGE_BYTES, stage < steps)
        _load_weights(weight, weights, loaded.index(stage), stage, first, (begin + stage) * BK, stage < steps, N, PARTS)
    pdl_wait(True)
    for stage in gl.static_range(STAGES):
        at = [0, (begin + stage) * BK]
        tma.async_copy_global_to_shared(x, at, loaded.index(stage), inputs.index(stage), stage < steps)

    acc, up = gl.zeros([BN, BM], gl.float32, SUMS), gl.zeros([BN, BM], gl.float32, SUMS)
    for step in range(steps):
        own = step % STAGES
        mbarrier.wait(loaded.index(own), step // STAGES & 1)
        columns = inputs.index(own).permute([1, 0])
        summing = warpgroup_mma(weights.index(own * PARTS), columns, acc, is_async=True)
        if GATED:
            summing_up = warpgroup_mma(weights.index(own * PARTS + 1), columns, up, is_async=True)
            acc, up = warpgroup_mma_wait(0, deps=[summing, summing_up])
        else:
            acc = warpgroup_mma_wait(0, deps=[summing])
        thread_barrier()
        k, more = (begin + step + STAGES) * BK, step + STAGES < steps
        mbarrier.expect(loaded.index(own), STAGE_BYTES, more)
        _load_weights(weight, weights, loaded.index(own), own, first, k, more, N, PARTS)
        tma.async_copy_global_to_shared(x, [0, k], loaded.index(own), inputs.index(own), more)

    n, m = first + gl.arange(0, BN, gl.SliceLayout(1, SUMS)), gl.arange(0, BM, gl.SliceLayout(0, SUMS))
    if bias is not None:
        acc += gl.load(bias + n, (n < N) & (split == 0), other=0.0).to(gl.float32)[:, None]
        if GATED:
            up += gl.load(bias + N + n, n < N, other=0.0).to(gl.float32)[:, None]
    if GATED:
        acc = acc / (1 + gl.exp(-acc)) * up
    gl.store(out + (split * rows + m[None, :]) * N + n[:, None], acc, (m[None, :] < rows) & (n[:, None] < N))


class Tiling(NamedTuple):
    splits: int
    rows: int
    depth: int  # the inputs in a stage
    stages: int


def tiling_for(x: Tensor, weight: Tensor, gated: bool) -> Tiling | None:
    """Keeps all programs on the GPU at once, and at best one on each SM. Returns None if their stages would not fit."""
    (rows, inputs), sms = x.shape, sm_count(x.device)
    tiles, height = cdiv(len(weight) // (2 if gated else 1), _TILE), max(16, next_power_of_2(rows))
    most_splits = 1 if gated else max(1, min(8, inputs // 512))
    splits = max(1, min(most_splits, sms // tiles))
    if tiles * splits < 0.7 * sms:  # so few SMs cannot draw the whole bandwidth
        splits = min(most_splits, 2 * sms // tiles)
    room = _SM_BYTES // cdiv(tiles * splits, sms)
    for depth in (256, 128, 64):
        stages = room // (((2 if gated else 1) * _TILE + height) * depth * 2)
        if stages >= (5 if depth > 64 else 3):
            return Tiling(splits, height, depth, min(stages, 8, cdiv(cdiv(inputs, depth), splits)))
    return None


def gemm(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiling: Tiling) -> Tensor:
    """Returns `[splits, rows, outputs]`: SwiGLU in the input's dtype, or partials in float32."""
    outputs, layout = len(weight) // (2 if gated else 1), gl.NVMMASharedLayout(128, 16, rank=2)
    out = x.new_empty(tiling.splits, len(x), outputs, dtype=x.dtype if gated else torch.float32)
    _gemm[cdiv(outputs, _TILE), tiling.splits](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth], layout),
        TensorDescriptor.from_tensor(weight, [_TILE, tiling.depth], layout), bias, out, len(x),
        N=outputs, K=x.shape[1], SPLITS=tiling.splits, GATED=gated, STAGES=tiling.stages, launch_pdl=True,
    )  # fmt: skip
    return out
