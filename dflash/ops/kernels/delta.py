"""Gated DeltaNet for a step's blocks. A block is one tile, so its matrices are only read, and only once."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, Journal, States
from dflash.ops.kernels.delta_commit import commit_blocks as commit_blocks  # the ops' kernels are sought here
from dflash.ops.kernels.delta_conv import convolve
from dflash.ops.kernels.delta_norm import load_factors, new_reads, norm_and_gate, store_normed
from dflash.ops.kernels.delta_prefill import scan_chunks as scan_chunks
from dflash.ops.kernels.delta_prefill import scan_sequences as scan_sequences
from dflash.ops.kernels.delta_serial import run_serially
from dflash.ops.kernels.delta_solve import solve
from dflash.ops.kernels.delta_tile import BACKLOG, apply_solved, cells, head_sizes, load_rounded_matrix, load_tile
from dflash.ops.kernels.delta_tuning import block_tiles
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count


@triton.jit(do_not_specialize=["layer", "layers", "each", "all_rows", "slots"])
def _mix(
    projected, norm, out, mixed, solvers, scores, decays, crossings, matrices, backlog, of_slot, pending, slots,
    entries, layer, layers, each, all_rows, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, PART: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program takes `PART` value channels of a head. With all of them it also norms; else `out` gets the reads."""
    ENTRY: tl.constexpr = KEY_HEADS * DK + HEADS * DV
    part, head, request = 0 if PART == BD else tl.program_id(0) * PART, tl.program_id(1), tl.program_id(2)
    slot, own, stop = tl.load(slots + request), request.to(tl.int64) * HEADS + head, (request.to(tl.int64) + 1) * each
    row, dv = stop - each + tl.arange(0, ROWS)[:, None], part + tl.arange(0, PART)[None, :]
    updates, place = KEY_HEADS * DK + head * DV + dv, tl.arange(0, BACKLOG)[:, None]

    # The convolution has ended, so the matrix is read and multiplied while the tile is being solved.
    index = (tl.load(of_slot + slot) * layers + layer) * HEADS + head
    waits = (place < tl.load(pending + slot)) & (dv < DV)
    matrix = load_rounded_matrix(matrices, index, part, DK, DV, PART, BD, mixed.dtype.element_ty)
    old_u = tl.trans(tl.load(backlog + ((slot * layers + layer) * BACKLOG + place) * ENTRY + updates, waits, other=0.0))
    q, k, v = load_tile(mixed, request, head, part, KEY_HEADS, HEADS, ROWS, PART, BD)
    if PART == BD:
        factors = load_factors(projected, norm, head, row, stop, all_rows, KEY_HEADS, HEADS, DK, DV, BD, SPLITS)
    known = tl.dot(matrix, tl.trans(k), input_precision="ieee")
    read = tl.dot(matrix, tl.trans(q), input_precision="ieee")
    pdl_wait(PDL)

    left = tl.exp(tl.load(decays + own * ROWS + tl.arange(0, ROWS)))[None, :]
    crossings += cells(2 * own, BACKLOG, ROWS)
    by_keys, by_queries = tl.load(crossings), tl.load(crossings + BACKLOG * ROWS)
    solver, own_scores = tl.load(solvers + cells(own, ROWS, ROWS)), tl.load(scores + cells(own, ROWS, ROWS))
    known = tl.dot(old_u, by_keys, tl.where(left == left, left, 0.0) * known, input_precision="ieee")
    read = tl.dot(old_u, by_queries, left * read, input_precision="ieee")
    read, u = apply_solved(tl.trans(v) - known, read, solver, own_scores)
    tl.store(entries + row * ENTRY + updates, tl.trans(u), (row < stop) & (dv < DV))
    if PART == BD:
        store_normed(out, tl.trans(read), factors, head, row, stop, eps, HEADS, DV)
    else:
        tl.store(out + cells((own * BD + part) // PART, PART, ROWS), read)


@triton.jit(do_not_specialize_on_alignment=["places", "sources"])
def _copy_states(pool, places, sources, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    place, source = tl.load(places + tl.program_id(1)), tl.load(sources + tl.program_id(1))
    if place != source:
        n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(pool + source * SIZE + n, n < tl.where(source > 0, SIZE, 0), other=0)
        tl.store(pool + place * SIZE + n, x, n < SIZE)


def verify_blocks(
    projected: Tensor,
    weights: DeltaWeights,
    layer: int,
    states: States,
    rows: Rows,
    journal: Journal,
    ancestors: Tensor | None = None,
) -> Tensor:
    projected, shape, requests, sizes = (
        projected.contiguous(),
        weights.shape,
        len(rows.slots),
        head_sizes(weights.shape),
    )
    if rows.batch_invariant and ancestors is None:
        return run_serially(projected, weights, layer, states, rows, journal)
    crowded = shape.value_heads * requests > sm_count(projected.device) and not rows.batch_invariant
    tile = max(16, next_power_of_2(rows.max_rows))
    tiles = block_tiles(tile, states.tails.element_size(), sizes["BD"], crowded)
    tiled = convolve(projected, weights, tile, requests, layer, (states, rows), journal, ancestors, tiles.conv_warps)
    solved = solve(projected, weights, tiled, layer, (states, rows, journal), ancestors, tiles.solve_warps)
    parts, width = sizes["BD"] // tiles.part, shape.value_heads * shape.value_dim
    out = new_reads(weights, tiled) if parts > 1 else tiled.mixed.new_empty(tiled.all_rows, width)
    _mix[parts, shape.value_heads, requests](
        projected, weights.norm, out, tiled.mixed, *solved, states.matrices, states.backlog.entries,
        states.of_slot, states.pending, rows.slots.contiguous(), journal.entries[layer],
        layer, len(journal.entries), rows.max_rows, tiled.all_rows, weights.eps,
        ROWS=tile, PART=tiles.part, SPLITS=len(projected), num_warps=tiles.mix_warps,
        **sizes, **pdl_options(out.device),
    )  # fmt: skip
    return norm_and_gate(projected, weights, tiled, out) if parts > 1 else out


def copy_states(pool: Tensor, places: Tensor, sources: Tensor) -> None:
    size = pool.stride(0)
    _copy_states[cdiv(size, 4096), len(places)](
        pool, places.contiguous(), sources.contiguous(), SIZE=size, BLOCK=4096, **pdl_options(pool.device)
    )
