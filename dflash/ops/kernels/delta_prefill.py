"""Gated DeltaNet's prefill in its chunked form, which fills the GPU with a single prompt.

Once all tiles of rows are solved, one kernel walks them in order with five small GEMMs each, and splits a head's value
channels over programs.
"""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, States
from dflash.ops.kernels.delta_commit import save_tails
from dflash.ops.kernels.delta_conv import convolve
from dflash.ops.kernels.delta_norm import new_reads, norm_and_gate
from dflash.ops.kernels.delta_serial import run_serially
from dflash.ops.kernels.delta_solve import solve
from dflash.ops.kernels.delta_tile import (
    advanced,
    apply_solved,
    cells,
    head_sizes,
    load_matrix,
    load_tile,
    next_save,
    store_matrix,
)
from dflash.ops.kernels.delta_tuning import prefill_tiles
from dflash.ops.kernels.launch import pdl_options, pdl_wait
from dflash.ops.kernels.ragged import first_tile


@triton.jit
def _scan_tile(matrix, mixed, solvers, scores, decays, reads, number, head, part, stop, KEY_HEADS, HEADS, ROWS):
    """Stores what a tile's rows read, and returns the matrix after the first `stop` of them."""
    PART: tl.constexpr = matrix.shape[0]
    BD: tl.constexpr = matrix.shape[1]
    own, t = (number * HEADS + head).to(tl.int64), tl.arange(0, ROWS)
    whole = tl.load(decays + own * ROWS + stop - 1)
    q, k, v = load_tile(mixed, number, head, part, KEY_HEADS, HEADS, ROWS, PART, BD)
    decayed = tl.load(decays + own * ROWS + t)
    rounded, left = matrix.to(k.dtype), tl.exp(decayed)[None, :]
    errors = tl.trans(v) - tl.where(left == left, left, 0.0) * tl.dot(rounded, tl.trans(k), input_precision="ieee")
    read, square = left * tl.dot(rounded, tl.trans(q), input_precision="ieee"), cells(own, ROWS, ROWS)
    read, u = apply_solved(errors, read, tl.load(solvers + square), tl.load(scores + square))
    tl.store(reads + cells((own * BD + part) // PART, PART, ROWS), read)
    return advanced(matrix, k, u, tl.where(t < stop, decayed, float("inf")), whole)


@triton.jit(do_not_specialize=["layer", "layers", "slots", "starts"])
def _scan_chunks(
    matrices, of_slot, mark_positions, mark_states, slots, starts, lengths,
    mixed, solvers, scores, decays, reads, layer, layers,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, PART: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program holds `PART` value channels of one head's matrix."""
    part, head, request = tl.program_id(0) * PART, tl.program_id(1), tl.program_id(2)
    pdl_wait(PDL)
    count = (tl.load(starts + request + 1) - tl.load(starts + request)).to(tl.int32)
    if count == 0:  # a request that pads would only copy the scratch state
        return
    slot = tl.load(slots + request)
    own, length, first = tl.load(of_slot + slot), tl.load(lengths + slot), first_tile(starts, request, 1, ROWS)
    matrix = load_matrix(matrices, (own * layers + layer) * HEADS + head, part, DK, DV, PART, BD)

    done, served = 0, -1
    while served < MARKS:
        stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, done, served, MARKS)
        last = first + (stop - 1) // ROWS
        for tile in tl.range(first + tl.maximum(done - 1, 0) // ROWS, last, num_stages=STAGES):
            matrix = _scan_tile(
                matrix, mixed, solvers, scores, decays, reads, tile, head, part, ROWS, KEY_HEADS, HEADS, ROWS
            )
        rest = (stop - 1) % ROWS + 1
        saved = _scan_tile(
            matrix, mixed, solvers, scores, decays, reads, last, head, part, rest, KEY_HEADS, HEADS, ROWS
        )
        store_matrix(matrices, (place * layers + layer) * HEADS + head, part, saved, DK, DV)
        done = stop


@triton.jit(do_not_specialize=["tiles_each"])
def _scan_sequences(
    mixed, solvers, scores, decays, reads, tiles_each,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, PART: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    part, head, first = tl.program_id(0) * PART, tl.program_id(1), tl.program_id(2) * tiles_each
    matrix = tl.zeros((PART, BD), tl.float32)
    pdl_wait(PDL)
    for tile in tl.range(first, first + tiles_each, num_stages=STAGES):
        matrix = _scan_tile(
            matrix, mixed, solvers, scores, decays, reads, tile, head, part, ROWS, KEY_HEADS, HEADS, ROWS
        )


def scan_chunks(projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows) -> Tensor:
    projected, sizes, requests = projected.contiguous(), head_sizes(weights.shape), len(rows.slots)
    if rows.batch_invariant:
        out = run_serially(projected, weights, layer, states, rows)
    else:
        tile, scanning = prefill_tiles(states.tails.element_size(), sizes["BD"], projected.device)
        tiled = convolve(projected, weights, tile, requests, layer, (states, rows))
        solved, reads = solve(projected, weights, tiled), new_reads(weights, tiled)
        _scan_chunks[sizes["BD"] // scanning["PART"], sizes["HEADS"], requests](
            states.matrices, states.of_slot, states.mark_positions, states.mark_states,
            rows.slots.contiguous(), rows.starts, rows.lengths,
            tiled.mixed, solved.solvers, solved.scores, solved.decays, reads, layer, states.matrices.shape[1],
            ROWS=tile, MARKS=states.mark_states.shape[1], **scanning, **sizes, **pdl_options(projected.device),
        )  # fmt: skip
        out = norm_and_gate(projected, weights, tiled, reads)
    save_tails(projected[None], layer, states, rows)
    return out


def scan_sequences(projected: Tensor, weights: DeltaWeights, sequences: int) -> Tensor:
    projected, shape, width = projected.contiguous(), weights.shape, head_sizes(weights.shape)["BD"]
    tile, scanning = prefill_tiles(weights.conv.element_size(), width, projected.device)
    tiled = convolve(projected, weights, tile, sequences)
    solved, reads = solve(projected, weights, tiled), new_reads(weights, tiled)
    _scan_sequences[width // scanning["PART"], shape.value_heads, sequences](
        tiled.mixed, solved.solvers, solved.scores, solved.decays, reads, len(reads) // sequences,
        KEY_HEADS=shape.key_heads, HEADS=shape.value_heads, BD=width, ROWS=tile,
        **scanning, **pdl_options(projected.device),
    )  # fmt: skip
    return norm_and_gate(projected, weights, tiled, reads)
