"""Gated DeltaNet's prefill in its chunked form, which fills the GPU with a single prompt.

Once all tiles of rows are solved, one kernel walks them in order with five small GEMMs each, and splits a head's value
channels over programs. A last one norms and gates what that one read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, States
from dflash.ops.kernels.delta_solve import head_sizes, solve_tiles
from dflash.ops.kernels.delta_tile import advanced, cells, conv_inputs, locate_tile, next_save, run_tile, store_rows
from dflash.ops.kernels.launch import has_large_tiles, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials
from dflash.ops.kernels.ragged import first_tile


@triton.jit
def _scan_tile(matrix, mixed, solvers, scores, decays, reads, number, head, part, stop, KEY_HEADS, HEADS, ROWS):
    """Stores what a tile's rows read, and returns the matrix after the first `stop` of them."""
    own = (number * HEADS + head).to(tl.int64)
    whole = tl.load(decays + own * (2 * ROWS) + stop - 1)
    read, u, k, decayed = run_tile(matrix, mixed, solvers, scores, decays, number, head, part, KEY_HEADS, HEADS, ROWS)
    PART: tl.constexpr = matrix.shape[0]
    tl.store(reads + cells((own * matrix.shape[1] + part) // PART, PART, ROWS), read)
    return advanced(matrix, k, u, tl.where(tl.arange(0, ROWS) < stop, decayed, float("inf")), whole)


@triton.jit(do_not_specialize=["layer", "layers", "all_rows", "slots", "starts"])
def _scan_tiles(
    projected, matrices, tails, of_slot, mark_positions, mark_states, slots, starts, lengths,
    mixed, solvers, scores, decays, reads, layer, layers, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    CONV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
    PART: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program holds `PART` value channels of one head's matrix. The head's first program also saves its tail."""
    HEAD: tl.constexpr = 2 * DK + DV
    WIDTH: tl.constexpr = 2 * KEY_HEADS * DK + 2 * HEADS * DV + 2 * HEADS
    part, head, request = tl.program_id(0) * PART, tl.program_id(1), tl.program_id(2)
    key_head = head // (HEADS // KEY_HEADS)
    pdl_wait(PDL)
    start = tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start).to(tl.int32)
    if count == 0:  # a request that pads would only copy the scratch state
        return
    slot = tl.load(slots + request)
    own, length, first = tl.load(of_slot + slot), tl.load(lengths + slot), first_tile(starts, request, 1, ROWS)
    old_tail = tails + ((own * layers + layer) * HEADS + head) * (CONV - 1) * HEAD
    dv, dk = part + tl.arange(0, PART)[:, None], tl.arange(0, BD)[None, :]
    cell, in_matrix = dv * DK + dk, (dk < DK) & (dv < DV)
    matrix = tl.load(matrices + ((own * layers + layer) * HEADS + head) * DV * DK + cell, in_matrix, other=0.0)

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
        done, index = stop, (place * layers + layer) * HEADS + head
        tl.store(matrices + index * DV * DK + cell, saved, in_matrix)
        if part == 0:
            back, c = tl.arange(0, BT)[:, None], tl.arange(0, BH)[None, :]
            v_at = 2 * KEY_HEADS * DK + head * DV - 2 * DK
            channel = c + tl.where(c < DK, key_head * DK, tl.where(c < 2 * DK, (KEY_HEADS + key_head - 1) * DK, v_at))
            latest = conv_inputs(
                projected + start * WIDTH + channel, old_tail + c,
                stop + back + 1 - CONV, (back < CONV - 1) & (c < HEAD), all_rows.to(tl.int64) * WIDTH,
                WIDTH, HEAD, CONV, SPLITS,
            )  # fmt: skip
            tl.debug_barrier()  # other threads may still be reading the old tail
            store_rows(tails + index * (CONV - 1) * HEAD, latest, back, CONV - 1, HEAD, HEAD)


@triton.jit(do_not_specialize=["requests", "all_rows", "starts"])
def _norm_and_gate(
    projected, norm, reads, out, starts, requests, all_rows, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    head, number = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    _, first, start, count = locate_tile(starts, requests, 0, number, ROWS)
    if first >= count:
        return
    row, dv = start + first + tl.arange(0, ROWS)[:, None], tl.arange(0, BD)[None, :]
    read = tl.trans(tl.load(reads + cells(number * HEADS + head, BD, ROWS))).to(tl.float32)
    at = projected + row * WIDTH + CHANNELS + head * DV + dv
    z = load_partials(at, all_rows.to(tl.int64) * WIDTH, (row < start + count) & (dv < DV), SPLITS)
    scale = tl.load(norm + dv, dv < DV, other=0.0).to(tl.float32) * tl.rsqrt(tl.sum(read * read, 1) / DV + eps)[:, None]
    store_rows(out + head * DV, read * scale * z * tl.sigmoid(z), row, start + count, DV, HEADS * DV)


def _tiling(item_bytes: int, width: int, device: torch.device) -> tuple[int, dict[str, int]]:
    """Returns the rows of a tile, and the scan's launch options."""
    if item_bytes * width > 256:  # larger tiles would overrun the shared memory of smaller cards
        return 16, {"PART": 16, "STAGES": 1}
    return 32, {"PART": min(64, width), "STAGES": 4 if has_large_tiles(device) else 3}


def scan_chunks(projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows) -> Tensor:
    shape, (splits, all_rows, _), requests = weights.shape, projected.shape, len(rows.slots)
    projected, heads, new, shared = projected.contiguous(), shape.value_heads, states.tails.new_empty, head_sizes(shape)
    tile, scanning = _tiling(states.tails.element_size(), shared["BD"], projected.device)
    solved = solve_tiles(projected, weights, tile, requests, layer, (states, rows))
    tiles, out = len(solved.mixed), new(all_rows, heads * shape.value_dim)
    # Before its norm, a read can be too small for float16.
    reads = new(tiles, heads, shared["BD"], tile, dtype=out.dtype if out.dtype == torch.bfloat16 else torch.float32)
    shared |= {"ROWS": tile, "SPLITS": splits, **pdl_options(out.device)}
    _scan_tiles[shared["BD"] // scanning["PART"], heads, requests](
        projected, states.matrices, states.tails, states.of_slot, states.mark_positions, states.mark_states,
        rows.slots.contiguous(), rows.starts, rows.lengths, *solved, reads, layer, states.matrices.shape[1], all_rows,
        CONV=shape.conv_size, BT=next_power_of_2(shape.conv_size - 1), BH=next_power_of_2(shape.head_channels),
        MARKS=states.mark_states.shape[1], **scanning, **shared,
    )  # fmt: skip
    _norm_and_gate[heads, tiles](
        projected, weights.norm, reads, out, rows.starts, requests, all_rows, weights.eps, **shared
    )
    return out
