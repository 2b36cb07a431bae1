"""The part of Gated DeltaNet that needs no matrix: the triangular system of each tile of rows, all tiles at once.

Parents come before their children, so a tree's system is a chain's under the mask of its ancestors. The rows of a
backlog are ancestors of all, whose updates are known.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import BACKLOG_ROWS, DeltaWeights, Journal, States
from dflash.ops.kernels.delta_conv import VARYING, Tiled
from dflash.ops.kernels.delta_tile import BACKLOG, cells, head_sizes, locate_tile
from dflash.ops.kernels.launch import pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials


class Solved(NamedTuple):
    """Each is `[tiles, heads, ...]`."""

    solvers: Tensor  # [rows, rows]: maps the rows' errors to their updates
    scores: Tensor  # [rows, rows]: of a key with the queries that see it, decayed
    decays: Tensor  # [rows], float32: summed from the matrix on; NaN from a row that is not finite
    crossings: Tensor | None  # [2, BACKLOG_ROWS, rows]: of the backlog's keys with the keys and the queries, decayed


@triton.jit
def load_gates(projected, a_log, dt_bias, head, row, real, all_rows, KEY_HEADS, HEADS, DK, DV, SPLITS):
    """Returns the rates `beta` and the decays `g` of the pass's rows `row`."""
    WIDTH: tl.constexpr = 2 * (KEY_HEADS * DK + HEADS * DV + HEADS)
    gates, stride = projected + (row + 1) * WIDTH - 2 * HEADS + head, all_rows.to(tl.int64) * WIDTH
    beta = tl.sigmoid(load_partials(gates, stride, real, SPLITS))
    a = load_partials(gates + HEADS, stride, real, SPLITS) + tl.load(dt_bias + head).to(tl.float32)
    speed = -tl.exp(tl.load(a_log + head).to(tl.float32))
    return beta, tl.where(real, speed * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0.0)


@triton.jit
def sound_gates(beta, g, sizes, number, head, KEY_HEADS, HEADS):
    """A row with anything that is not finite gets the rate 0 and the decay NaN."""
    ROWS: tl.constexpr = g.shape[0]
    sizes += number.to(tl.int64) * ((2 * KEY_HEADS + HEADS) * ROWS) + tl.arange(0, ROWS)
    queries = sizes + head // (HEADS // KEY_HEADS) * ROWS
    size = tl.load(queries) + tl.load(queries + KEY_HEADS * ROWS) + tl.load(sizes + (2 * KEY_HEADS + head) * ROWS)
    sound = size + beta - g < float("inf")
    return tl.where(sound, beta, 0.0), tl.where(sound, g, float("nan"))


@triton.jit
def _later_pair(_, __, first, second):
    return first, second


@triton.jit
def _joined_in_pairs(inverse, corners, PRECISION: tl.constexpr):
    return inverse - tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)


@triton.jit
def _inverse_of_unit_triangle(strict, PRECISION: tl.constexpr):
    """Inverts the identity plus a strict triangle, by joining diagonal blocks in pairs: a series would cancel."""
    apart = tl.arange(0, strict.shape[0])[:, None] ^ tl.arange(0, strict.shape[0])[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -strict, 0.0))
    LEVELS: tl.constexpr = 4 + strict.shape[0] // 32  # the logarithm of 16, 32 or 64
    if PRECISION == "tf32x3":  # unrolled, it would take long to compile
        for level in range(1, LEVELS):
            inverse = _joined_in_pairs(inverse, tl.where(apart >> level == 1, strict, 0.0), PRECISION)
    else:
        for level in tl.static_range(1, LEVELS):
            inverse = _joined_in_pairs(inverse, tl.where(apart >> level == 1, strict, 0.0), PRECISION)
    return inverse


@triton.jit(do_not_specialize=[*VARYING, "layer", "layers", "slots"])
def _solve(
    projected, a_log, dt_bias, ancestors, mixed, sizes, solvers, scores, decays, crossings,
    backlog, backlog_decays, pending, slots, journal_decays, layer, layers, starts, requests, each, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With `slots`, a tile is a request's whole block, and follows its backlog."""
    head, number = tl.program_id(0), tl.program_id(1)
    request, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    t, key_head = tl.arange(0, ROWS), head // (HEADS // KEY_HEADS)
    row, real, j, i = start + first + t, first + t < count, t[:, None], t[None, :]
    beta, g = load_gates(projected, a_log, dt_bias, head, row, real, all_rows, KEY_HEADS, HEADS, DK, DV, SPLITS)
    seen = j <= i
    if ancestors is not None:
        seen = (tl.load(ancestors + row, real, other=0)[None, :] >> j.to(tl.int64)) & 1 != 0
    if slots is not None:
        slot, place, d = tl.load(slots + request), tl.arange(0, BACKLOG), tl.arange(0, BD)[None, :]
        old, waits = (slot * layers + layer) * BACKLOG + place, place < tl.load(pending + slot)
        old_keys = backlog + old[:, None] * (KEY_HEADS * DK + HEADS * DV) + key_head * DK + d
        old_k = tl.load(old_keys, waits[:, None] & (d < DK), other=0.0)
        old_g = tl.load(backlog_decays + old * HEADS + head, waits, other=0.0)
        old_whole = tl.sum(old_g)
        old_after = old_whole - tl.cumsum(old_g, 0)
    pdl_wait(PDL)
    if first >= count:
        return

    queries, own = number.to(tl.int64) * (2 * KEY_HEADS + HEADS) + key_head, number.to(tl.int64) * HEADS + head
    q, k = tl.load(mixed + cells(queries, ROWS, BD)), tl.load(mixed + cells(queries + KEY_HEADS, ROWS, BD))
    beta, g = sound_gates(beta, g, sizes, number, head, KEY_HEADS, HEADS)
    # This scan changes nothing. Without it, each thread would load and compute the gates of all rows that it uses.
    beta, g = tl.associative_scan((beta, g), 0, _later_pair)
    decayed = tl.cumsum(g, 0) if ancestors is None else tl.sum(tl.where(seen, g[:, None], 0.0), 0)
    if slots is None:
        tl.store(decays + own * ROWS + t, decayed)
    else:
        tl.store(decays + own * ROWS + t, old_whole + decayed)
        tl.store(journal_decays + row * HEADS + head, g, real)
        fade = tl.exp(old_after[:, None] + decayed[None, :])
        fade = tl.where(fade == fade, fade, 0.0)
        crossings += cells(2 * own, BACKLOG, ROWS)
        tl.store(crossings, tl.dot(old_k, tl.trans(k), input_precision=PRECISION) * fade)
        tl.store(crossings + BACKLOG * ROWS, tl.dot(old_k, tl.trans(q), input_precision=PRECISION) * fade)

    between = tl.exp(decayed[None, :] - decayed[:, None])
    between = tl.where(seen & (between == between), between, 0.0)
    tl.store(scores + cells(own, ROWS, ROWS), tl.dot(k, tl.trans(q), input_precision=PRECISION) * between)
    overlaps = tl.where(j < i, tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta[None, :], 0.0)
    tl.store(solvers + cells(own, ROWS, ROWS), _inverse_of_unit_triangle(overlaps, PRECISION) * beta[:, None])


def _precision(dtype: torch.dtype, tile: int) -> str:
    """Says how float32 operands are multiplied. Without tensor cores, the largest tile takes too long to compile."""
    if dtype != torch.float32:
        return "tf32"
    return "ieee" if tile < 64 else "tf32x3"


def solve(
    projected: Tensor,
    weights: DeltaWeights,
    tiled: Tiled,
    layer: int = 0,
    step: tuple[States, Rows, Journal] | None = None,
    ancestors: Tensor | None = None,
    warps: int = 2,
) -> Solved:
    """In a `step`, each block is one tile, and the journal gets the decays."""
    (tiles, _, tile, _), heads, new = tiled.mixed.shape, weights.shape.value_heads, tiled.mixed.new_empty
    solved = Solved(
        solvers=new(tiles, heads, tile, tile),
        scores=new(tiles, heads, tile, tile),
        decays=new(tiles, heads, tile, dtype=torch.float32),
        crossings=new(tiles, heads, 2, BACKLOG_ROWS, tile) if step else None,
    )
    stored: list[Tensor | None] = [None] * 5
    layers = 1
    if step:
        states, rows, journal = step
        stored = [*states.backlog, states.pending, rows.slots.contiguous(), journal.decays[layer]]
        layers = len(journal.decays)
    _solve[heads, tiles](
        projected, weights.a_log, weights.dt_bias, ancestors, tiled.mixed, tiled.sizes, *solved, *stored,
        layer, layers, *tiled.layout,
        ROWS=tile, SPLITS=len(projected), PRECISION=_precision(tiled.mixed.dtype, tile),
        num_warps=warps, **head_sizes(weights.shape), **pdl_options(projected.device),
    )  # fmt: skip
    return solved
