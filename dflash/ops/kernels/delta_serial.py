"""Gated DeltaNet row by row, for batch-invariant passes.

The chunked form rounds differently wherever its tiles begin. Here a row does the same sums in a prompt and in a block,
whatever came with it. The value channels of a matrix do not depend on each other, so they make the parallelism.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, Journal, States
from dflash.ops.kernels import delta_tuning as tuning
from dflash.ops.kernels.delta_conv import VARYING, convolve
from dflash.ops.kernels.delta_norm import new_reads, norm_and_gate
from dflash.ops.kernels.delta_solve import load_gates, sound_gates
from dflash.ops.kernels.delta_tile import (
    advanced_by_row,
    head_sizes,
    load_matrix,
    locate_tile,
    next_save,
    store_matrix,
)
from dflash.ops.kernels.launch import cdiv, pdl_options, pdl_wait
from dflash.ops.kernels.ragged import first_tile

_TILE = 16


@triton.jit(do_not_specialize=VARYING)
def _store_gates(
    projected, a_log, dt_bias, sizes, gates, journal_decays, starts, requests, each, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, number, t = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    _, first, start, count = locate_tile(starts, requests, each, number, ROWS)
    row, real = start + first + t, first + t < count
    beta, g = load_gates(projected, a_log, dt_bias, head, row, real, all_rows, KEY_HEADS, HEADS, DK, DV, SPLITS)
    pdl_wait(PDL)
    if first >= count:
        return
    beta, g = sound_gates(beta, g, sizes, number, head, KEY_HEADS, HEADS)
    gates += (number.to(tl.int64) * HEADS + head) * (2 * ROWS) + t
    tl.store(gates, beta)
    tl.store(gates + ROWS, g)
    if journal_decays is not None:
        tl.store(journal_decays + row * HEADS + head, g, real)


@triton.jit
def _load_row(mixed, gates, first, row, head, dv, KEY_HEADS, HEADS, BD, ROWS):
    """Returns a row's query and key `[1, BD]`, its values at the channels `dv`, its rate and its decay."""
    number, t, d = (first + row // ROWS).to(tl.int64), row % ROWS, tl.arange(0, BD)[None, :]
    mixed += (number * (2 * KEY_HEADS + HEADS) * ROWS + t) * BD
    queries = mixed + head // (HEADS // KEY_HEADS) * (ROWS * BD) + d
    gates += (number * HEADS + head) * (2 * ROWS) + t
    v = tl.load(mixed + (2 * KEY_HEADS + head) * (ROWS * BD) + dv)
    return tl.load(queries), tl.load(queries + KEY_HEADS * ROWS * BD), v, tl.load(gates), tl.load(gates + ROWS)


@triton.jit(do_not_specialize=["layer", "layers", "slots", "starts", "block_tiles", "entries"])
def _recur(
    matrices, of_slot, mark_positions, mark_states, slots, starts, lengths, mixed, gates, reads, entries,
    layer, layers, block_tiles,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, PART: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A block of `block_tiles` writes its updates to the journal, and a chunk, for which that is 0, saves its states.

    The choice is made at run time, so that both sum with the very same instructions.
    """
    part, head, request = tl.program_id(0) * PART, tl.program_id(1), tl.program_id(2)
    start, slot, dv = tl.load(starts + request), tl.load(slots + request), part + tl.arange(0, PART)[:, None]
    count, own = (tl.load(starts + request + 1) - start).to(tl.int32), tl.load(of_slot + slot)
    length, is_block = tl.load(lengths + slot), block_tiles > 0
    first = tl.where(is_block, request * block_tiles, first_tile(starts, request, 1, ROWS))
    matrix = load_matrix(matrices, (own * layers + layer) * HEADS + head, part, DK, DV, PART, BD)
    pdl_wait(PDL)
    if count == 0:
        return

    entries += KEY_HEADS * DK + head * DV
    done, served = 0, -1
    while served < MARKS:
        stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, done, served, MARKS)
        loaded = _load_row(mixed, gates, first, tl.minimum(done, count - 1), head, dv, KEY_HEADS, HEADS, BD, ROWS)
        for row in range(done, stop):
            q, k, v, beta, g = loaded  # the next row loads meanwhile
            loaded = _load_row(
                mixed, gates, first, tl.minimum(row + 1, count - 1), head, dv, KEY_HEADS, HEADS, BD, ROWS
            )
            matrix *= tl.exp(g)
            u = (beta * (v.to(tl.float32) - tl.sum(matrix * k.to(tl.float32), 1)[:, None])).to(k.dtype)
            matrix = advanced_by_row(matrix, k, u)
            tile = ((first + row // ROWS) * HEADS + head).to(tl.int64)
            tl.store(reads + (tile * BD + dv) * ROWS + row % ROWS, tl.sum(matrix * q.to(tl.float32), 1)[:, None])
            tl.store(entries + (start + row) * (KEY_HEADS * DK + HEADS * DV) + dv, u, (dv < DV) & is_block)
        if not is_block:
            store_matrix(matrices, (place * layers + layer) * HEADS + head, part, matrix, DK, DV)
        done = stop


def run_serially(
    projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows, journal: Journal | None = None
) -> Tensor:
    """Verifies chains into a `journal`. Without one it keeps all rows, and saves the matrices."""
    requests, sizes = len(rows.slots), head_sizes(weights.shape) | pdl_options(projected.device)
    tiled = convolve(projected, weights, _TILE, requests, layer, (states, rows), journal)
    reads, heads = new_reads(weights, tiled), weights.shape.value_heads
    gates = reads.new_empty(len(reads), heads, 2, _TILE, dtype=torch.float32)
    _store_gates[heads, len(reads)](
        projected, weights.a_log, weights.dt_bias, tiled.sizes, gates, journal.decays[layer] if journal else None,
        *tiled.layout, ROWS=_TILE, SPLITS=len(projected), num_warps=1, enable_fp_fusion=tiled.fuses, **sizes,
    )  # fmt: skip
    unwritten = tiled.mixed  # stands in for a journal, with the same type
    _recur[sizes["BD"] // tuning.SERIAL_PART, heads, requests](
        states.matrices, states.of_slot, states.mark_positions, states.mark_states,
        rows.slots.contiguous(), rows.starts, rows.lengths, tiled.mixed, gates, reads,
        journal.entries[layer] if journal else unwritten,
        layer, states.matrices.shape[1], cdiv(rows.max_rows, _TILE) if journal else 0,
        ROWS=_TILE, PART=tuning.SERIAL_PART, MARKS=states.mark_states.shape[1], num_warps=1, **sizes,
    )  # fmt: skip
    return norm_and_gate(projected, weights, tiled, reads)
