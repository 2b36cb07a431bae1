"""The part of Gated DeltaNet that needs no matrix, for all tiles of rows at once: the convolution, and then each tile's
triangular system. A step and a prefill both begin with it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaShape, DeltaWeights, Journal, States
from dflash.ops.kernels.delta_tile import cells, conv_inputs, locate_tile, store_rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials

_VARYING = ["requests", "each", "all_rows", "starts"]


class Solved(NamedTuple):
    """Each is `[tiles, heads, ...]`, and padded with zeros. A row that is not finite is zeros too."""

    mixed: Tensor  # [rows, channels] after the convolution: all normed queries, all normed keys, then all values
    solvers: Tensor  # [rows, rows]: maps the rows' errors to their updates
    scores: Tensor  # [rows, rows]: of a key with the queries from its own on, decayed
    decays: Tensor  # [2, rows], float32: summed from the tile's start, and alone; NaN with a row that is not finite


@triton.jit
def _filter(column, conv, tail, row, inside, real, split_stride, WIDTH, HEAD, CHANNELS, CONV, SPLITS):
    """Returns the convolution at a request's rows `row`, and their own inputs, rounded as a tail holds them."""
    mixed = tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(CONV):
        x = conv_inputs(column, tail, row + tap + 1 - CONV, inside, split_stride, WIDTH, HEAD, CONV, SPLITS)
        x = x.to(conv.dtype.element_ty)
        mixed += x.to(tl.float32) * tl.load(conv + tap * CHANNELS, real, other=0.0).to(tl.float32)
    return mixed, x


@triton.jit(do_not_specialize=[*_VARYING, "layer", "layers", "journal_slots", "journal_rows", "slots"])
def _convolve(
    projected, conv, tails, of_slot, slots, starts, mixed, sizes, inputs,
    layer, layers, requests, each, all_rows, journal_slots, journal_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    CONV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program takes one head of queries, keys or values. `sizes` gets each row's squared length before the norm."""
    HEAD: tl.constexpr = 2 * DK + DV
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    index, number = tl.program_id(0), tl.program_id(1)
    kind = tl.minimum(index // KEY_HEADS, 2)  # 0 for queries, 1 for keys, 2 for values
    head = tl.where(kind < 2, index % KEY_HEADS * GROUP, index - 2 * KEY_HEADS)  # the first value head that reads it
    dim = DK if DK == DV else tl.where(kind < 2, DK, DV)
    d = tl.arange(0, BD)[None, :] + tl.zeros((ROWS, 1), tl.int32)  # the weights then load in the rows' layout
    channel = index * dim + tl.where(kind < 2, 0, 2 * KEY_HEADS * (DK - DV)) + d
    pdl_wait(PDL)
    request, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    if first >= count:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    column, conv, inside = projected + start * WIDTH + channel, conv + channel, (row < count) & (d < dim)
    stride = all_rows.to(tl.int64) * WIDTH
    if slots is not None and first < CONV - 1:
        state = tl.load(of_slot + tl.load(slots + request))
        tail = tails + ((state * layers + layer) * HEADS + head) * (CONV - 1) * HEAD + kind * DK + d
        x, raw = _filter(column, conv, tail, row, inside, d < dim, stride, WIDTH, HEAD, CHANNELS, CONV, SPLITS)
    else:
        x, raw = _filter(column, conv, None, row, inside, d < dim, stride, WIDTH, HEAD, CHANNELS, CONV, SPLITS)
    if inputs is not None:
        entry = (tl.minimum(tl.load(slots + request), journal_slots - 1) * layers + layer) * HEADS + head
        for reader in range(tl.where(kind < 2, GROUP, 1)):
            store_rows(inputs + (entry + reader) * journal_rows * HEAD + kind * DK, raw, row, count, dim, HEAD)

    x *= tl.sigmoid(x)
    size = tl.sum(x * x, 1)[:, None]
    scale = tl.where(kind < 2, tl.rsqrt((size + 1e-6) * tl.where(kind == 0, DK, 1)), 1.0)
    place = number * tl.num_programs(0) + index
    # Zero times NaN is NaN, so a triangular GEMM would carry a bad row to the rows before it.
    tl.store(mixed + cells(place, ROWS, BD), tl.where(size < float("inf"), x * scale, 0.0))
    tl.store(sizes + cells(place, ROWS, 1), size)


@triton.jit
def _inverse_of_unit_triangle(strict, PRECISION: tl.constexpr):
    """Inverts the identity plus a strict triangle, by joining diagonal blocks in pairs: a series would cancel."""
    apart = tl.arange(0, strict.shape[0])[:, None] ^ tl.arange(0, strict.shape[0])[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -strict, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < strict.shape[0]:
            joined = tl.dot(inverse, tl.where(apart >> level == 1, strict, 0.0), input_precision=PRECISION)
            inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=_VARYING)
def _solve(
    projected, a_log, dt_bias, starts, sizes, mixed, solvers, scores, decays, requests, each, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * (KEY_HEADS * DK + HEADS * DV + HEADS)
    head, number = tl.program_id(0), tl.program_id(1)
    _, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    t = tl.arange(0, ROWS)
    real, stride = first + t < count, all_rows.to(tl.int64) * WIDTH
    gates = projected + (start + first + t + 1) * WIDTH - 2 * HEADS + head
    beta = tl.sigmoid(load_partials(gates, stride, real, SPLITS))
    a = load_partials(gates + HEADS, stride, real, SPLITS) + tl.load(dt_bias + head).to(tl.float32)
    speed = -tl.exp(tl.load(a_log + head).to(tl.float32))
    g = tl.where(real, speed * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0.0)
    pdl_wait(PDL)
    if first >= count:
        return

    queries = number.to(tl.int64) * (2 * KEY_HEADS + HEADS) + head // (HEADS // KEY_HEADS)
    keys, values = queries + KEY_HEADS, number.to(tl.int64) * (2 * KEY_HEADS + HEADS) + 2 * KEY_HEADS + head
    q, k = tl.load(mixed + cells(queries, ROWS, BD)), tl.load(mixed + cells(keys, ROWS, BD))
    size = tl.load(sizes + queries * ROWS + t) + tl.load(sizes + keys * ROWS + t) + tl.load(sizes + values * ROWS + t)
    sound = size + beta - g < float("inf")
    own, j, i = number.to(tl.int64) * HEADS + head, t[:, None], t[None, :]
    g = tl.where(sound, g, float("nan"))
    decayed = tl.cumsum(g, 0)
    tl.store(decays + own * (2 * ROWS) + t, decayed)
    tl.store(decays + own * (2 * ROWS) + ROWS + t, g)

    beta = tl.where(sound, beta, 0.0)
    between = tl.exp(decayed[None, :] - decayed[:, None])
    between = tl.where((j <= i) & (between == between), between, 0.0)
    tl.store(scores + cells(own, ROWS, ROWS), tl.dot(k, tl.trans(q), input_precision="ieee") * between)
    overlaps = tl.where(j < i, tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[None, :], 0.0)
    tl.store(solvers + cells(own, ROWS, ROWS), _inverse_of_unit_triangle(overlaps, PRECISION) * beta[:, None])


def head_sizes(shape: DeltaShape) -> dict[str, Any]:
    return {
        "KEY_HEADS": shape.key_heads, "HEADS": shape.value_heads, "DK": shape.key_dim, "DV": shape.value_dim,
        "BD": max(16, next_power_of_2(max(shape.key_dim, shape.value_dim))),
    }  # fmt: skip


def solve_tiles(
    projected: Tensor,
    weights: DeltaWeights,
    tile: int,
    requests: int,
    layer: int = 0,
    cache: tuple[States, Rows] | None = None,
    journal: Journal | None = None,
) -> Solved:
    """Without a cache, the requests have equal rows and start from nothing. A journal gets the convolution's inputs."""
    shape, (splits, all_rows, _), new = weights.shape, projected.shape, weights.conv.new_empty
    tails = of_slot = slots = starts = None
    if cache:
        states, rows = cache
        tails, of_slot, slots = states.tails, states.of_slot, rows.slots.contiguous()
        starts = None if rows.uniform else rows.starts
    each, shared = all_rows // requests, head_sizes(shape) | {"ROWS": tile, "SPLITS": splits}
    shared |= pdl_options(projected.device)
    # A ragged request may end inside a tile.
    tiles = requests * cdiv(each, tile) if starts is None else cdiv(all_rows, tile) + requests - 1
    heads, all_heads = shape.value_heads, 2 * shape.key_heads + shape.value_heads
    sizes = new(tiles, all_heads, tile, dtype=torch.float32)
    solved = Solved(
        mixed=new(tiles, all_heads, tile, shared["BD"]),
        solvers=new(tiles, heads, tile, tile),
        scores=new(tiles, heads, tile, tile),
        decays=new(tiles, heads, 2, tile, dtype=torch.float32),
    )
    journal_slots, _, _, journal_rows = journal.decays.shape if journal else (0, 0, 0, 0)
    _convolve[all_heads, tiles](
        projected, weights.conv.permute(2, 1, 0).contiguous(), tails, of_slot, slots, starts,
        solved.mixed, sizes, journal and journal.inputs,
        layer, 1 if tails is None else tails.shape[1], requests, each, all_rows, journal_slots, journal_rows,
        CONV=shape.conv_size, **shared,
    )  # fmt: skip
    _solve[heads, tiles](
        projected, weights.a_log, weights.dt_bias, starts, sizes, *solved, requests, each, all_rows,
        PRECISION="ieee" if weights.conv.dtype == torch.float32 else "tf32", num_warps=2, **shared,
    )  # fmt: skip
    return solved
