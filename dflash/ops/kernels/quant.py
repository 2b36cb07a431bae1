"""GEMMs on quantised weights. Few rows take our kernel, and so does a pass that must be batch-invariant. Many rows go
to the vendor's GEMMs: in FP8 as they are, or else through a dequantised copy of a part of the matrix."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.fp8 import FP8
from dflash.ops.kernels import quant_tuning as tuning
from dflash.ops.kernels.fp8 import quantize_padded, quantize_rows
from dflash.ops.kernels.head import fused_argmax, fuses
from dflash.ops.kernels.launch import cdiv, has_gluon, pdl_options, pdl_wait
from dflash.ops.kernels.linear import SKINNY_ROWS, gate
from dflash.ops.kernels.quant_tile import (
    block_scales,
    from_e4m3,
    gate_tile,
    multiply,
    row_factors,
    scaled_tile,
    store_tile,
    tile_rows,
)
from dflash.ops.kernels.quant_tuning import Tiles
from dflash.ops.kernels.sample import sample
from dflash.ops.quant import SCRATCH_BYTES
from dflash.ops.quant_weight import TILE, Layout, QuantWeight


@triton.jit(do_not_specialize=["scale_stride", "rows", "span"])
def _gemm(
    x, x_scales, scale_stride, values, scales, row_scales, rest_x, rest, bias, out, rows, span,
    L: tl.constexpr, REST: tl.constexpr, GATED: tl.constexpr, TILE_SUMS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program sums `span` inputs for `BN` rows of the weight. The first programs take the 16-bit rows of `rest`."""
    WIDTH: tl.constexpr = L.outputs // 2 if GATED else L.outputs
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    read = tl.minimum(m, rows - 1)  # lanes past the edge read a valid row again; their sums are not stored
    tile, start = tl.program_id(1) - (REST.outputs + BR - 1) // BR, tl.program_id(2) * span
    stop = tl.minimum(start + span, L.inputs)
    pdl_wait(PDL)
    if rest is not None:  # noqa: SIM102 (the first condition is settled when compiling)
        if tile < 0:
            own = tl.program_id(1) * BR + tl.arange(0, BR)
            sums = multiply(
                rest_x, None, 0, read, rest, None, None, 0, own % REST.outputs, start, stop,
                L.inputs, REST, 128 if BM <= 32 else 64, STAGES, False,
            )  # fmt: skip
            store_tile(out, sums, bias, m, rows, WIDTH + own, WIDTH + REST.outputs, WIDTH + REST.outputs)
            return
    n = tile_rows(tile, tl.arange(0, BN), WIDTH, GATED)
    acc = multiply(
        x, x_scales, scale_stride, read, values, scales, row_scales, L.outputs, n, start, stop,
        L.inputs, L, BK, STAGES, TILE_SUMS,
    )  # fmt: skip
    if GATED:
        if bias is not None:
            acc += tl.load(bias + n).to(tl.float32)[:, None]
        store_tile(out, gate_tile(acc), None, m, rows, tile * (BN // 2) + tl.arange(0, BN // 2), WIDTH, WIDTH)
    else:
        store_tile(out, acc, bias, m, rows, tile * BN + tl.arange(0, BN), WIDTH, WIDTH + REST.outputs)


@triton.jit(do_not_specialize=["start", "rows"])
def _dequantize(
    values, scales, row_scales, out, start, rows,
    L: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    row, tile = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    n, k = start + tl.minimum(row, rows - 1), tile * BK + tl.arange(0, BK)[None, :]
    pdl_wait(PDL)
    if L.encoding == "fp8":
        weights = from_e4m3(tl.load(values + n.to(tl.int64)[:, None] * L.inputs + k, k < L.inputs), tl.float32)
        if scales is not None:
            weights *= block_scales(scales, n, tile, L)[:, None]
    else:
        weights = scaled_tile(values, scales, n, tile * L.outputs, L, DTYPE)
    if row_scales is not None:
        weights = weights.to(tl.float32) * row_factors(row_scales, n, L, DTYPE)
    tl.store(out + row.to(tl.int64)[:, None] * L.inputs + k, weights, (row[:, None] < rows) & (k < L.inputs))


def dequantize(out: Tensor, weight: QuantWeight, start: int = 0) -> Tensor:
    layout, tables = weight.layout, (weight.scales, weight.row_scales)
    depth = layout.group if layout.encoding == "fp8" and layout.group else TILE
    _dequantize[cdiv(len(out), 64), cdiv(layout.inputs, depth)](
        weight.values, *tables, out, start, len(out), L=layout, BN=64, BK=depth, **pdl_options(out.device)
    )
    return out


def operands(weight: QuantWeight) -> tuple[Tensor | None, ...]:
    """Returns a weight's tensors as `multiply` takes them."""
    values = weight.values.view(FP8) if weight.layout.fp8_inputs else weight.values
    return values, weight.scales, weight.row_scales


def inputs_for(x: Tensor, layout: Layout, tiles: Tiles) -> tuple[Tensor, Tensor | None, int]:
    """Returns the activations as `multiply` takes them: with FP8 inputs, in FP8, unless the GEMM is to round them."""
    if not layout.fp8_inputs or (layout.group and tiles.fused):
        return x, None, 0
    values, scales = quantize_padded(x, layout.group)
    return values, scales, len(scales)


def _fits_hopper_int4(x: Tensor, layout: Layout) -> bool:
    is_aligned = x.element_size() == 2 and layout.inputs % 8 == x.data_ptr() % 16 == 0
    is_its_kind = layout.encoding == "int4" and layout.group == TILE and len(x) >= tuning.HOPPER_LEAST_ROWS
    return is_its_kind and is_aligned and has_gluon(x.device)


def _own_gemm(
    x: Tensor,
    weight: QuantWeight,
    bias: Tensor | None,
    batch_invariant: bool,
    form: str,
    rest: Tensor | None = None,
) -> Tensor:
    """`form` is partials, gated or logits. To be batch-invariant, all that shapes a sum is chosen as for one row."""
    x, layout, rows, gated = x.contiguous(), weight.layout, len(x), form == "gated"
    on_hopper = not batch_invariant and rest is None and _fits_hopper_int4(x, layout)
    if on_hopper:
        tiles = tuning.look_up(tuning.HOPPER, layout, rows, gated)
    else:
        tiles = tuning.look_up(tuning.DENSE, layout, 1 if batch_invariant else rows, gated)
        if batch_invariant:
            tiles = tiles._replace(m=128, stages=tiles.stages if rows <= tiles.m else 3)
        tiles = tuning.fitted(tiles, [layout], rows, x.dtype, x.device)
    row_tiles, span = cdiv(rows, tiles.m), cdiv(layout.inputs, TILE) * TILE
    if form == "partials":
        span = tuning.span_of(layout, tiles, 1 if batch_invariant else row_tiles, x.device)
    splits, more = cdiv(layout.inputs, span), 0 if rest is None else len(rest)
    is_rounded = gated or (form == "partials" and splits == 1 and rows > SKINNY_ROWS and not batch_invariant)
    width = layout.outputs // 2 if gated else layout.outputs + more
    out = x.new_empty(splits, rows, width, dtype=x.dtype if is_rounded else torch.float32)
    if on_hopper:
        from dflash.ops.kernels.hopper import int4

        int4.gemm(x, weight, bias, out, span, gated, tiles)
        return out
    # A tile of 16-bit rows must not take longer than those beside it. But large tiles have an SM each, and too many of
    # these would start a second wave.
    rest_rows = 64 if tiles.m > 64 and not batch_invariant else 16
    _gemm[row_tiles, cdiv(layout.outputs, tiles.n) + cdiv(more, rest_rows), splits](
        *inputs_for(x, layout, tiles), *operands(weight), None if rest is None else x, rest, bias, out, rows, span,
        L=layout, REST=Layout("plain", more, layout.inputs), GATED=gated,
        TILE_SUMS=tiles.fused, BM=tiles.m, BN=tiles.n, BK=tuning.depth(layout, tiles), BR=rest_rows,
        STAGES=tiles.stages, num_stages=tiles.stages, num_warps=tiles.warps, **pdl_options(x.device),
    )  # fmt: skip
    return out


def _fp8_on_hopper(x: Tensor, weight: QuantWeight, bias: Tensor | None, gated: bool) -> Tensor | None:
    """Returns the result of Hopper's own kernel, if that takes these operands."""
    layout = weight.layout
    if not (has_gluon(x.device) and layout.fp8_inputs and layout.inputs % 16 == 0 and x.element_size() == 2):
        return None

    from dflash.ops.kernels.hopper import linear as hopper

    block_rows, scales = (layout.block_rows, weight.scales) if layout.group else (0, weight.row_scales)
    tiling = hopper.tiling_for(len(x), weight.values, gated, block_rows)
    if tiling is None or scales is None or layout.group not in (0, hopper.BLOCK):
        return None
    rounded, x_scales = quantize_rows(x, layout.group)
    both = hopper.Scales(x_scales, scales, block_rows)
    return hopper.gemm(rounded, weight.values.view(FP8), bias, gated, tiling, x.dtype, both)


def _scaled_mm(x: Tensor, values: Tensor, scales: Tensor, group: int, out: Tensor) -> None:
    """`scales` is the weight's: for each row, or with a `group` its grid. `out` has the rows of `quantize_padded`."""
    rounded, x_scales = quantize_padded(x, group)
    x_scales, own = (x_scales, scales.T) if group else (x_scales.T.view(-1, 1), scales[None])
    torch._scaled_mm(rounded, values.view(FP8).T, x_scales, own, out_dtype=x.dtype, use_fast_accum=not group, out=out)


@cache
def has_scaled_mm(device: torch.device, group: int, has_rest: bool = False) -> bool:
    """Tries the vendor's FP8 GEMM. Which scales it takes depends on the card, CUDA and torch: blocks need Hopper.

    With `has_rest`, it must write into a wider tensor.
    """
    steps = torch.arange(256 * 512, device=device).view(256, 512)
    x, values = (steps[:10] % 15 - 7).bfloat16(), (steps % 11 - 5).float().to(FP8)
    grid = 1 + steps[:2, :4].float() % 3
    scales = grid if group else grid[:, 0].repeat_interleave(TILE)
    each = grid.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1) if group else scales[:, None]
    wanted, out = x.float() @ (values.float() * each).T, x.new_zeros(12, 272 if has_rest else 256)
    try:
        _scaled_mm(x, values, scales, group, out[:, :256])
    except (RuntimeError, ValueError):
        return False
    return bool((out[:10, :256] - wanted).norm() <= 0.01 * wanted.norm())


def _uses_vendor_gemm(x: Tensor, layout: Layout, batch_invariant: bool, rest: Tensor | None = None) -> bool:
    if batch_invariant or len(x) <= tuning.OWN_ROWS[tuning.kind_of(layout)]:
        return False
    if not layout.fp8_inputs:
        return True
    has_known_scales = layout.group == 0 or layout.group == layout.block_rows == TILE
    unit, more = 4 * layout.group or 16, 0 if rest is None else len(rest)  # cuBLAS wants blocks in fours
    is_aligned = layout.outputs % 16 == layout.inputs % unit == more % 8 == 0
    is_possible = x.is_cuda and x.dtype == torch.bfloat16 and has_known_scales and is_aligned
    return is_possible and has_scaled_mm(x.device, layout.group, rest is not None)


def _vendor_gemm(x: Tensor, weight: QuantWeight, bias: Tensor | None, rest: Tensor | None = None) -> Tensor:
    layout, outputs = weight.layout, weight.layout.outputs
    padded = x.new_empty(cdiv(len(x), 4) * 4, outputs if rest is None else outputs + len(rest))
    out = padded[: len(x)]
    if layout.fp8_inputs:
        scales = weight.scales if layout.group else weight.row_scales
        assert scales is not None
        _scaled_mm(x, weight.values, scales, layout.group, padded[:, :outputs])
    else:
        parts = cdiv(outputs * layout.inputs * x.element_size(), SCRATCH_BYTES)
        scratch = x.new_empty(cdiv(outputs, parts * 256) * 256, layout.inputs)
        for start in range(0, outputs, len(scratch)):
            part = dequantize(scratch[: outputs - start], weight, start)
            torch.mm(x, part.T, out=out[:, start : start + len(part)])
    if rest is not None:
        torch.mm(x, rest.T, out=out[:, outputs:])
    return out if bias is None else out.add_(bias)


def quant_project(
    x: Tensor, weight: QuantWeight, bias: Tensor | None, batch_invariant: bool = False, rest: Tensor | None = None
) -> Tensor:
    if not batch_invariant and rest is None and (partials := _fp8_on_hopper(x, weight, bias, gated=False)) is not None:
        return partials
    if _uses_vendor_gemm(x, weight.layout, batch_invariant, rest):
        return _vendor_gemm(x, weight, bias, rest)[None]
    return _own_gemm(x, weight, bias, batch_invariant, "partials", rest)


def quant_gated_project(x: Tensor, weight: QuantWeight, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    if not batch_invariant and (gated := _fp8_on_hopper(x, weight, bias, gated=True)) is not None:
        return gated[0]
    if _uses_vendor_gemm(x, weight.layout, batch_invariant):
        return gate(_vendor_gemm(x, weight, bias))
    return _own_gemm(x, weight, bias, batch_invariant, "gated")[0]


def quant_logits(x: Tensor, weight: QuantWeight, batch_invariant: bool = False) -> Tensor:
    return _own_gemm(x, weight, None, batch_invariant, "logits")[0]


def quant_head_argmax(x: Tensor, weight: QuantWeight, batch_invariant: bool = False) -> Tensor:
    if batch_invariant or tuning.kind_of(weight.layout) != "fp8 rows" or not fuses(weight.values):
        return sample(quant_logits(x, weight, batch_invariant), None)
    values, scales = quantize_rows(x)
    return fused_argmax(values, weight.values.view(FP8), (scales, weight.row_scales))
