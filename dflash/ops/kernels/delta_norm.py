"""The end of Gated DeltaNet: what each value head read is normed, and multiplied by its gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.delta import DeltaWeights
from dflash.ops.kernels.delta_conv import VARYING, Tiled
from dflash.ops.kernels.delta_tile import cells, head_sizes, locate_tile
from dflash.ops.kernels.launch import pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials


@triton.jit
def load_factors(projected, norm, head, row, stop, all_rows, KEY_HEADS, HEADS, DK, DV, BD, SPLITS):
    """Returns the norm's weight times the gate, for the pass's rows `row`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    dv = tl.arange(0, BD)[None, :]
    scale, at = tl.load(norm + dv, dv < DV, other=0.0), projected + row * WIDTH + CHANNELS + head * DV + dv
    z = load_partials(at, all_rows.to(tl.int64) * WIDTH, (row < stop) & (dv < DV), SPLITS)
    return z * tl.sigmoid(z) * scale.to(tl.float32)


@triton.jit
def store_normed(out, read, factors, head, row, stop, eps, HEADS, DV):
    dv = tl.arange(0, read.shape[1])[None, :]
    factors *= tl.rsqrt(tl.sum(read * read, 1) / DV + eps)[:, None]
    tl.store(out + (row * HEADS + head) * DV + dv, factors * read, (row < stop) & (dv < DV))


@triton.jit(do_not_specialize=VARYING)
def _norm_and_gate(
    projected, norm, reads, out, eps, starts, requests, each, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, number = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    _, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    if first >= count:
        return
    row, stop = start + first + tl.arange(0, ROWS)[:, None], start + count
    read = tl.trans(tl.load(reads + cells(number * HEADS + head, BD, ROWS))).to(tl.float32)
    read = tl.where(row < stop, read, 0.0)  # the other rows may never have been written
    factors = load_factors(projected, norm, head, row, stop, all_rows, KEY_HEADS, HEADS, DK, DV, BD, SPLITS)
    store_normed(out, read, factors, head, row, stop, eps, HEADS, DV)


def new_reads(weights: DeltaWeights, tiled: Tiled) -> Tensor:
    """Allocates `[tiles, heads, channels, rows]`. Before its norm, a read can be too small for float16."""
    tiles, _, tile, width = tiled.mixed.shape
    dtype = torch.bfloat16 if tiled.mixed.dtype == torch.bfloat16 else torch.float32
    return tiled.mixed.new_empty(tiles, weights.shape.value_heads, width, tile, dtype=dtype)


def norm_and_gate(projected: Tensor, weights: DeltaWeights, tiled: Tiled, reads: Tensor) -> Tensor:
    tiles, heads, _, tile = reads.shape
    out = tiled.mixed.new_empty(tiled.all_rows, heads * weights.shape.value_dim)
    _norm_and_gate[heads, tiles](
        projected, weights.norm, reads, out, weights.eps, *tiled.layout,
        ROWS=tile, SPLITS=len(projected), enable_fp_fusion=tiled.fuses,
        **head_sizes(weights.shape), **pdl_options(out.device),
    )  # fmt: skip
    return out
