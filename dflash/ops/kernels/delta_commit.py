"""Keeps the accepted rows of Gated DeltaNet, in all layers at once: in the tails, and in a backlog or the matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import Journal, States
from dflash.ops.kernels.delta_tile import (
    BACKLOG,
    advanced,
    advanced_by_row,
    conv_inputs,
    head_sizes,
    load_matrix,
    next_save,
    store_matrix,
)
from dflash.ops.kernels.delta_tuning import commit_tiles
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count

_BLOCK = 1024  # channels for each program that copies rows
_COPIED_ROWS = tl.constexpr(4)


@triton.jit
def _on_path(path, path_stride, request, place, real):
    """Returns the rows of a block that stand at these places of its accepted path."""
    if path is None:
        return place
    else:
        return tl.load(path + request * path_stride + place, real, other=0).to(tl.int32)


@triton.jit
def _apply_tile(matrix, entries, decays, row, real, head, part, KEY_HEADS, HEADS, DK, DV):
    """Applies rows of a backlog or of a journal, as far as they are `real`."""
    dk, dv = tl.arange(0, matrix.shape[1])[None, :], part + tl.arange(0, matrix.shape[0])[None, :]
    entries += row[:, None] * (KEY_HEADS * DK + HEADS * DV)
    k = tl.load(entries + head // (HEADS // KEY_HEADS) * DK + dk, real[:, None] & (dk < DK), other=0.0)
    u = tl.load(entries + KEY_HEADS * DK + head * DV + dv, real[:, None] & (dv < DV), other=0.0)
    g = tl.load(decays + row * HEADS + head, real, other=0.0)
    return advanced(matrix, k, tl.trans(u), tl.cumsum(g, 0), tl.sum(g))


@triton.jit
def _apply_row(matrix, entries, decays, row, head, part, KEY_HEADS, HEADS, DK, DV):
    dk, dv = tl.arange(0, matrix.shape[1])[None, :], part + tl.arange(0, matrix.shape[0])[:, None]
    entries += row * (KEY_HEADS * DK + HEADS * DV)
    k = tl.load(entries + head // (HEADS // KEY_HEADS) * DK + dk, dk < DK, other=0.0)
    u = tl.load(entries + KEY_HEADS * DK + head * DV + dv, dv < DV, other=0.0)
    return advanced_by_row(matrix * tl.exp(tl.load(decays + row * HEADS + head)), k, u)


@triton.jit(do_not_specialize=["layers", "journal_rows", "path_stride", "slots", "starts"])
def _save_matrices(
    counts, path, matrices, backlog, backlog_decays, of_slot, pending, mark_positions, mark_states,
    slots, starts, lengths, entries, decays, places, layers, journal_rows, path_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    PART: tl.constexpr, SERIAL: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes the snapshots, and the request's own matrices if its backlog overflows. Else `places` says where it ends.

    Most steps write nothing, so a few programs share the heads of all layers, and mostly end at once.
    """
    PARTS: tl.constexpr = (DV + PART - 1) // PART
    request = tl.program_id(1)
    pdl_wait(PDL)
    slot, count, start = tl.load(slots + request), tl.load(counts + request).to(tl.int32), tl.load(starts + request)
    own, length, waiting = tl.load(of_slot + slot), tl.load(lengths + slot), tl.load(pending + slot).to(tl.int32)
    overflows = waiting + count > (0 if SERIAL else BACKLOG)
    if tl.program_id(0) == 0:
        tl.store(places + request, tl.where(overflows, -1, waiting))
    stop, served = 0, -1
    while served < MARKS:
        stop, served, state = next_save(mark_positions, mark_states, slot, length, own, count, stop, served, MARKS)
        items = tl.where((served < MARKS) | overflows, layers * HEADS * PARTS, 0)
        for item in range(tl.program_id(0), items, tl.num_programs(0)):
            layer, head, part = item // (HEADS * PARTS), item // PARTS % HEADS, item % PARTS * PART
            matrix = load_matrix(matrices, (own * layers + layer) * HEADS + head, part, DK, DV, PART, BD)
            first = layer * journal_rows + start
            if SERIAL:
                for place in range(stop):
                    row = first + _on_path(path, path_stride, request, place, True)
                    matrix = _apply_row(matrix, entries, decays, row, head, part, KEY_HEADS, HEADS, DK, DV)
            else:
                t = tl.arange(0, BACKLOG)
                old = (slot * layers + layer) * BACKLOG + t
                matrix = _apply_tile(
                    matrix, backlog, backlog_decays, old, t < waiting, head, part, KEY_HEADS, HEADS, DK, DV
                )
                for done in range(0, stop, BACKLOG):
                    real = done + t < stop
                    new = first + _on_path(path, path_stride, request, done + t, real)
                    matrix = _apply_tile(matrix, entries, decays, new, real, head, part, KEY_HEADS, HEADS, DK, DV)
            store_matrix(matrices, (state * layers + layer) * HEADS + head, part, matrix, DK, DV)


@triton.jit(do_not_specialize=["journal_rows", "path_stride", "slots", "starts"])
def _extend_backlogs(
    counts, path, backlog, backlog_decays, pending, slots, starts, entries, decays, places, journal_rows, path_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, BH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    block, layer, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    column, head = block * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, BH)[None, :]
    pdl_wait(PDL)
    slot, place, start = tl.load(slots + request), tl.load(places + request), tl.load(starts + request)
    count = tl.where(place >= 0, tl.load(counts + request), 0).to(tl.int32)
    if block + layer == 0:
        tl.store(pending + slot, tl.maximum(place + count, 0))
    for done in range(0, count, _COPIED_ROWS):
        t = done + tl.arange(0, _COPIED_ROWS)[:, None]
        source = layer * journal_rows + start + _on_path(path, path_stride, request, t, t < count)
        goal = (slot * tl.num_programs(1) + layer) * BACKLOG + place + t
        inside = (t < count) & (column < WIDTH)
        tl.store(backlog + goal * WIDTH + column, tl.load(entries + source * WIDTH + column, inside), inside)
        inside = (t < count) & (head < tl.where(block == 0, HEADS, 0))
        tl.store(backlog_decays + goal * HEADS + head, tl.load(decays + source * HEADS + head, inside), inside)


@triton.jit(do_not_specialize=["first_layer", "layers", "all_rows", "path_stride", "slots", "starts"])
def _save_tails(
    inputs, counts, path, tails, of_slot, mark_positions, mark_states, slots, starts, lengths,
    first_layer, layers, all_rows, path_stride,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, CONV: tl.constexpr, SPLITS: tl.constexpr,
    BT: tl.constexpr, BLOCK: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    layer, request = first_layer + tl.program_id(1), tl.program_id(2)
    back, channel = tl.arange(0, BT)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    pdl_wait(PDL)
    slot, start = tl.load(slots + request), tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start if counts is None else tl.load(counts + request)).to(tl.int32)
    if count == 0:
        return
    own, length, stride = tl.load(of_slot + slot), tl.load(lengths + slot), all_rows.to(tl.int64) * WIDTH
    column = inputs + tl.program_id(1) * SPLITS * stride + start * WIDTH + channel
    old, inside = tails + (own * layers + layer) * (CONV - 1) * CHANNELS, (back < CONV - 1) & (channel < CHANNELS)
    stop, served = 0, -1
    while served < MARKS:
        stop, served, state = next_save(mark_positions, mark_states, slot, length, own, count, stop, served, MARKS)
        place = stop + back + 1 - CONV
        row = tl.where(place < 0, place, _on_path(path, path_stride, request, place, (place >= 0) & (place < stop)))
        latest = conv_inputs(column, old + channel, row, inside, stride, WIDTH, CHANNELS, CONV, SPLITS)
        tl.debug_barrier()  # other threads may still be reading the old tail
        tl.store(tails + ((state * layers + layer) * (CONV - 1) + back) * CHANNELS + channel, latest, inside)


def save_tails(
    inputs: Tensor,
    first_layer: int,
    states: States,
    rows: Rows,
    counts: Tensor | None = None,
    path: Tensor | None = None,
) -> None:
    """`inputs` is `[layers, splits, rows, width]`, and begins with the channels. Without `counts` all rows are kept."""
    (layers, splits, all_rows, width), (kept, channels) = inputs.shape, states.tails.shape[2:]
    block = min(_BLOCK, next_power_of_2(channels))
    _save_tails[cdiv(channels, block), layers, len(rows.slots)](
        inputs, counts, path, states.tails, states.of_slot, states.mark_positions, states.mark_states,
        rows.slots.contiguous(), rows.starts, rows.lengths,
        first_layer, states.tails.shape[1], all_rows, 0 if path is None else path.stride(0),
        WIDTH=width, CHANNELS=channels, CONV=kept + 1, SPLITS=splits, BT=next_power_of_2(kept), BLOCK=block,
        MARKS=states.mark_states.shape[1], **pdl_options(inputs.device),
    )  # fmt: skip


def commit_blocks(counts: Tensor, states: States, rows: Rows, journal: Journal, path: Tensor | None = None) -> None:
    (layers, journal_rows, width), sizes = journal.entries.shape, head_sizes(states.shape) | pdl_options(counts.device)
    counts, slots, heads = counts.contiguous(), rows.slots.contiguous(), states.shape.value_heads
    places, path_stride = torch.empty_like(counts), 0 if path is None else path.stride(0)
    tiles, sms = commit_tiles(journal.entries.element_size(), sizes["BD"]), sm_count(counts.device)
    items = layers * heads * cdiv(states.shape.value_dim, tiles.part)
    _save_matrices[min(items, max(sms, tiles.per_sm * sms // len(counts))), len(counts)](
        counts, path, states.matrices, *states.backlog, states.of_slot, states.pending,
        states.mark_positions, states.mark_states, slots, rows.starts, rows.lengths,
        journal.entries, journal.decays, places, layers, journal_rows, path_stride,
        PART=tiles.part, SERIAL=rows.batch_invariant, MARKS=states.mark_states.shape[1],
        num_warps=tiles.warps, num_stages=1, **sizes,
    )  # fmt: skip
    if not rows.batch_invariant:
        block = min(_BLOCK, next_power_of_2(width))
        _extend_backlogs[cdiv(width, block), layers, len(counts)](
            counts, path, *states.backlog, states.pending, slots, rows.starts,
            journal.entries, journal.decays, places, journal_rows, path_stride,
            WIDTH=width, HEADS=heads, BLOCK=block, BH=next_power_of_2(heads), **pdl_options(counts.device),
        )  # fmt: skip
    save_tails(journal.inputs[:, None], 0, states, rows, counts, path)
