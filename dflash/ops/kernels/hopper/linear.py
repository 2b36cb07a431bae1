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

BLOCK = 128  # the inputs that share a scale, where FP8 weights have blocks
_MOST_ROWS = 128
_TILE = 64  # outputs for each program
_SM_BYTES = 216 * 1024  # of shared memory, less what the small kernels beside a GEMM need


@gluon.jit
def _load_weights(weight, buffers, barrier, stage, first, k, pred, N: gl.constexpr, PARTS: gl.constexpr):
    for part in gl.static_range(PARTS):
        tma.async_copy_global_to_shared(
            weight, [first + part * N, k], barrier, buffers.index(stage * PARTS + part), pred
        )


@gluon.jit
def _block_factors(x_scales, scale_stride, rows, of_weights, begin, steps, BM: gl.constexpr):
    """Returns, in shared memory, the product of both operands' scales for each step and row of the input."""
    STEPS: gl.constexpr = of_weights.shape[0]
    TABLE: gl.constexpr = of_weights.type.layout.parent
    step = gl.arange(0, STEPS, gl.SliceLayout(1, TABLE))[:, None]
    m = gl.arange(0, BM, gl.SliceLayout(0, TABLE))[None, :]
    own = gl.load(x_scales + (begin + step) * scale_stride + m, (step < steps) & (m < rows), other=0.0)
    factors = own * of_weights[:, None]
    table = gl.allocate_shared_memory(gl.float32, [STEPS, BM], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), factors)
    thread_barrier()
    return table._reinterpret(gl.float32, [STEPS, BM], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _scaled_sum(weights, columns, factors, acc):
    block = warpgroup_mma(weights, columns, acc, use_acc=False)
    return acc + block * factors.load(gl.SliceLayout(0, acc.type.layout))[None, :]


@gluon.jit(do_not_specialize=["scale_stride", "rows"])
def _gemm(
    x, weight, bias, x_scales, scale_stride, scales, out, rows,
    N: gl.constexpr, K: gl.constexpr, SPLITS: gl.constexpr, GATED: gl.constexpr, STAGES: gl.constexpr,
    BLOCK_ROWS: gl.constexpr, TABLE_STEPS: gl.constexpr,
):  # fmt: skip
    """The weights are the left operand: that side must be wide. A load past an edge gives zeros.

    FP8 operands have scales: for each row, or with `BLOCK_ROWS` for each stage's inputs and so many outputs.
    """
    BM: gl.constexpr = x.block_type.shape[0]
    BN: gl.constexpr = weight.block_type.shape[0]
    BK: gl.constexpr = weight.block_type.shape[1]
    BITS: gl.constexpr = x.dtype.primitive_bitwidth
    PARTS: gl.constexpr = 2 if GATED else 1
    STAGE_BYTES: gl.constexpr = (PARTS * BN + BM) * BK * BITS // 8
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 256 // BITS])
    first, split = gl.program_id(0) * BN, gl.program_id(1)
    begin = split * gl.cdiv(K, BK) // SPLITS
    steps = (split + 1) * gl.cdiv(K, BK) // SPLITS - begin
    weights = gl.allocate_shared_memory(weight.dtype, [STAGES * PARTS, BN, BK], weight.layout)
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, BM, BK], x.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
    fence_async_shared()
    if BLOCK_ROWS:
        each = gl.arange(0, TABLE_STEPS, gl.SliceLayout(1, gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0])))
        of_weights = gl.load(scales + first // BLOCK_ROWS * gl.cdiv(K, BK) + begin + each, each < steps, other=0.0)
        if GATED:
            of_up = gl.load(scales + (N + first) // BLOCK_ROWS * gl.cdiv(K, BK) + each, each < steps, other=0.0)
    for stage in gl.static_range(STAGES):
        mbarrier.expect(loaded.index(stage), STAGE_BYTES, stage < steps)
        _load_weights(weight, weights, loaded.index(stage), stage, first, (begin + stage) * BK, stage < steps, N, PARTS)
    pdl_wait(True)
    for stage in gl.static_range(STAGES):
        at = [0, (begin + stage) * BK]
        tma.async_copy_global_to_shared(x, at, loaded.index(stage), inputs.index(stage), stage < steps)
    if BLOCK_ROWS:
        factors = _block_factors(x_scales, scale_stride, rows, of_weights, begin, steps, BM)
        if GATED:
            up_factors = _block_factors(x_scales, scale_stride, rows, of_up, begin, steps, BM)

    acc, up = gl.zeros([BN, BM], gl.float32, SUMS), gl.zeros([BN, BM], gl.float32, SUMS)
    for step in range(steps):
        own = step % STAGES
        mbarrier.wait(loaded.index(own), step // STAGES & 1)
        columns = inputs.index(own).permute([1, 0])
        if BLOCK_ROWS:
            acc = _scaled_sum(weights.index(own * PARTS), columns, factors.index(step), acc)
            if GATED:
                up = _scaled_sum(weights.index(own * PARTS + 1), columns, up_factors.index(step), up)
        else:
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
    if BITS == 8 and not BLOCK_ROWS:
        of_rows = gl.load(x_scales + m, m < rows, other=0.0)[None, :]
        acc *= gl.load(scales + n, n < N, other=0.0)[:, None] * of_rows
        if GATED:
            up *= gl.load(scales + N + n, n < N, other=0.0)[:, None] * of_rows
    if bias is not None:
        acc += gl.load(bias + n, (n < N) & (split == 0), other=0.0).to(gl.float32)[:, None]
        if GATED:
            up += gl.load(bias + N + n, n < N, other=0.0).to(gl.float32)[:, None]
    if GATED:
        acc = acc * (1 / (1 + gl.exp(-acc))) * up  # as the portable kernel rounds it
    gl.store(out + (split * rows + m[None, :]) * N + n[:, None], acc, (m[None, :] < rows) & (n[:, None] < N))


class Tiling(NamedTuple):
    splits: int
    rows: int
    depth: int  # the inputs in a stage
    stages: int
    table_steps: int = 0  # the length of a program's table of block scales


class Scales(NamedTuple):
    """What goes with FP8 operands."""

    of_inputs: Tensor  # [rows, groups], stored group by group
    of_weights: Tensor  # [outputs], or [blocks down, blocks across]
    block_rows: int  # 0 for a scale in each row


def tiling_for(rows: int, weight: Tensor, gated: bool, block_rows: int = 0, fixed_splits: int = 0) -> Tiling | None:
    """Keeps all programs on the GPU at once, and at best one on each SM. Returns None if this kernel cannot do that.

    With `fixed_splits` there are so many, all of one length. The sums then have the bits of the portable kernel's.
    """
    parts, inputs, item_bytes, sms = 1 + gated, weight.shape[1], weight.element_size(), sm_count(weight.device)
    if not 0 < rows <= _MOST_ROWS or (block_rows and (block_rows % _TILE or len(weight) // parts % _TILE)):
        return None
    tiles, height = cdiv(len(weight) // parts, _TILE), max(16, next_power_of_2(rows))
    most_splits = 1 if gated else max(1, min(8, inputs // 512))
    splits = max(1, min(most_splits, sms // tiles))
    if tiles * splits < 0.7 * sms:  # so few SMs cannot draw the whole bandwidth
        splits = min(most_splits, 2 * sms // tiles)
    splits = fixed_splits or splits
    table_steps = next_power_of_2(cdiv(cdiv(inputs, BLOCK), splits)) if block_rows else 0
    room = _SM_BYTES // cdiv(tiles * splits, sms) - parts * table_steps * height * 4
    for row_bytes in (BLOCK,) if block_rows else (512, 256, 128):
        stages, depth = room // ((parts * _TILE + height) * row_bytes), row_bytes // item_bytes
        is_even = fixed_splits <= 1 or inputs % (splits * depth) == 0
        if stages >= (5 if row_bytes > 128 else 3) and is_even and depth <= 256:  # which is TMA's limit
            most = min(16 if block_rows else 8, cdiv(cdiv(inputs, depth), splits))
            return Tiling(splits, height, depth, min(stages, most), table_steps)
    return None


def gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tiling: Tiling, dtype: torch.dtype,
    scales: Scales | None = None,
) -> Tensor:  # fmt: skip
    """Returns `[splits, rows, outputs]`: SwiGLU in `dtype`, or partials in float32."""
    outputs, layout = len(weight) // (1 + gated), gl.NVMMASharedLayout(128, 8 * x.element_size(), rank=2)
    out = x.new_empty(tiling.splits, len(x), outputs, dtype=dtype if gated else torch.float32)
    tables = (scales.of_inputs, scales.of_inputs.stride(1), scales.of_weights) if scales else (None, 0, None)
    _gemm[cdiv(outputs, _TILE), tiling.splits](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth], layout),
        TensorDescriptor.from_tensor(weight, [_TILE, tiling.depth], layout), bias, *tables, out, len(x),
        N=outputs, K=x.shape[1], SPLITS=tiling.splits, GATED=gated, STAGES=tiling.stages,
        BLOCK_ROWS=scales.block_rows if scales else 0, TABLE_STEPS=tiling.table_steps, launch_pdl=True,
    )  # fmt: skip
    return out
