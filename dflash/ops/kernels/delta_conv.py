"""Gated DeltaNet's convolution, with which every pass begins. It cuts the pass into tiles of rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, Journal, States
from dflash.ops.kernels.delta_tile import cells, conv_inputs, head_sizes, locate_tile
from dflash.ops.kernels.launch import cdiv, pdl_options, pdl_wait

VARYING = ["requests", "each", "all_rows", "starts"]


class Tiled(NamedTuple):
    """A pass after its convolution. Tiles are padded with zeros, and a head's row that is not finite is zeros too."""

    mixed: Tensor  # [tiles, heads, rows, channels]: all normed queries, all normed keys, then all values
    sizes: Tensor  # [tiles, heads, rows], float32: the squared lengths before the norm
    starts: Tensor | None  # None where the requests have equal rows
    requests: int
    all_rows: int
    fuses: bool  # the compiler may fuse multiplies and adds, which it need not do alike for a prompt and a block

    @property
    def layout(self) -> tuple[Tensor | None, int, int, int]:
        """The kernels' arguments `starts`, `requests`, `each` and `all_rows`."""
        return self.starts, self.requests, self.all_rows // self.requests, self.all_rows


@triton.jit
def _row_before(row, bits):
    """Returns the row before this one in its text. In a tree, that is the next lower of a descendant's `bits`."""
    if bits is None:
        return row - 1
    else:
        above = bits & ~(tl.full(row.shape, -1, tl.int64) << tl.maximum(row, 0).to(tl.int64))
        highest = (above & ~(above >> 1)).to(tl.float32)  # with its second bit cleared, it cannot round up
        return tl.where(above != 0, (highest.to(tl.int32, bitcast=True) >> 23) - 127, row - 1)


@triton.jit
def _filter(column, conv, tail, row, bits, inside, real, split_stride, WIDTH, CHANNELS, CONV, SPLITS):
    """Returns the convolution at a request's rows `row`, and their own inputs, rounded as a tail holds them."""
    mixed = tl.zeros(inside.shape, tl.float32)
    for back in tl.static_range(CONV):
        x = conv_inputs(column, tail, row, inside, split_stride, WIDTH, CHANNELS, CONV, SPLITS)
        x = x.to(conv.dtype.element_ty)
        mixed += x.to(tl.float32) * tl.load(conv + (CONV - 1 - back) * CHANNELS, real, other=0.0).to(tl.float32)
        if back == 0:
            own = x
        row = _row_before(row, bits)
    return mixed, own


@triton.jit(do_not_specialize=[*VARYING, "layer", "layers", "slots"])
def _convolve(
    projected, conv, tails, of_slot, slots, ancestors, mixed, sizes, inputs, entries,
    layer, layers, starts, requests, each, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    CONV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program takes one head of queries, keys or values."""
    KEYS: tl.constexpr = KEY_HEADS * DK
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    index, number = tl.program_id(0), tl.program_id(1)
    kind = tl.minimum(index // KEY_HEADS, 2)  # 0 for queries, 1 for keys, 2 for values
    dim = DK if DK == DV else tl.where(kind < 2, DK, DV)
    d = tl.arange(0, BD)[None, :] + tl.zeros((ROWS, 1), tl.int32)  # the weights then load in the rows' layout
    channel = index * dim + tl.where(kind < 2, 0, 2 * KEY_HEADS * (DK - DV)) + d
    request, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    row = first + tl.arange(0, ROWS)[:, None]
    bits = None if ancestors is None else tl.load(ancestors + start + row, row < count, other=0)
    if slots is not None:
        tails += (tl.load(of_slot + tl.load(slots + request)) * layers + layer) * (CONV - 1) * CHANNELS
    pdl_wait(PDL)
    if first >= count:
        return
    column, conv, inside = projected + start * WIDTH + channel, conv + channel, (row < count) & (d < dim)
    stride = all_rows.to(tl.int64) * WIDTH
    if slots is not None and first < CONV - 1:
        x, raw = _filter(
            column, conv, tails + channel, row, bits, inside, d < dim, stride, WIDTH, CHANNELS, CONV, SPLITS
        )
    else:
        x, raw = _filter(column, conv, None, row, bits, inside, d < dim, stride, WIDTH, CHANNELS, CONV, SPLITS)

    x *= tl.sigmoid(x)
    size = tl.sum(x * x, 1)[:, None]
    scale = tl.where(kind < 2, tl.rsqrt((size + 1e-6) * tl.where(kind == 0, DK, 1)), 1.0)
    place = number * tl.num_programs(0) + index
    # Zero times NaN is NaN, so a triangular GEMM would carry a bad row to the rows before it.
    x = tl.where(size < float("inf"), x * scale, 0.0)
    tl.store(mixed + cells(place, ROWS, BD), x)
    tl.store(sizes + cells(place, ROWS, 1), size)
    if inputs is not None:
        tl.store(inputs + (start + row) * CHANNELS + channel, raw, inside)
        tl.store(entries + (start + row) * (CHANNELS - KEYS) + channel - KEYS, x, inside & (kind == 1))


def convolve(
    projected: Tensor,
    weights: DeltaWeights,
    tile: int,
    requests: int,
    layer: int = 0,
    cache: tuple[States, Rows] | None = None,
    journal: Journal | None = None,
    ancestors: Tensor | None = None,
    warps: int = 4,
) -> Tiled:
    """Without a cache, the requests have equal rows and start from nothing. A journal gets the inputs and the keys."""
    shape, (splits, all_rows, _), new = weights.shape, projected.shape, weights.conv.new_empty
    tails = of_slot = slots = starts = None
    if cache:
        states, rows = cache
        tails, of_slot, slots = states.tails, states.of_slot, rows.slots.contiguous()
        starts = None if rows.uniform else rows.starts
    # A ragged request may end inside a tile.
    tiles = requests * cdiv(all_rows // requests, tile) if starts is None else cdiv(all_rows, tile) + requests - 1
    heads, sizes = 2 * shape.key_heads + shape.value_heads, head_sizes(shape)
    buffers = new(tiles, heads, tile, sizes["BD"]), new(tiles, heads, tile, dtype=torch.float32)
    tiled = Tiled(*buffers, starts, requests, all_rows, fuses=not (cache and cache[1].batch_invariant))
    written = (journal.inputs[layer], journal.entries[layer]) if journal else (None, None)
    _convolve[heads, tiles](
        projected, weights.conv.permute(2, 1, 0).contiguous(), tails, of_slot, slots, ancestors,
        tiled.mixed, tiled.sizes, *written, layer, 1 if tails is None else tails.shape[1], *tiled.layout,
        CONV=shape.conv_size, ROWS=tile, SPLITS=splits, num_warps=warps, enable_fp_fusion=tiled.fuses,
        **sizes, **pdl_options(projected.device),
    )  # fmt: skip
    return tiled
