"""Gated DeltaNet for a step's blocks. One program holds one value head's matrix in registers."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, Journal, States
from dflash.ops.kernels.delta_prefill import scan_chunks as scan_chunks  # the op's kernel is sought here
from dflash.ops.kernels.delta_tile import TILE, advanced, conv_inputs, convolve, delta_rule, next_save, store_rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count
from dflash.ops.kernels.norm import load_partials


@triton.jit
def _cells(DK, DV, BK, BV):
    v, k = tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    return v * DK + k, (v < DV) & (k < DK)


@triton.jit
def _replay(matrix, keys, updates, decays, entry, count, DK, DV):
    """Applies the journal's `count` rows from `entry`."""
    dk, dv = tl.arange(0, matrix.shape[1])[None, :], tl.arange(0, matrix.shape[0])[None, :]
    for first in range(0, count, TILE):
        t = first + tl.arange(0, TILE)
        row = t[:, None]
        k = tl.load(keys + (entry + row) * DK + dk, (row < count) & (dk < DK), other=0.0)
        u = tl.load(updates + (entry + row) * DV + dv, (row < count) & (dv < DV), other=0.0)
        matrix = advanced(matrix, k, tl.trans(u), tl.load(decays + entry + t, t < count, other=0.0))
    return matrix


@triton.jit
def _save_tail(tails, inputs, source, place, entry, count, HEAD, CONV, BT, BH):
    """Writes tail number `place`, as tail number `source` is after the journal's `count` rows from `entry`."""
    back, c = tl.arange(0, BT)[:, None], tl.arange(0, BH)[None, :]
    old, inside = tails + source * (CONV - 1) * HEAD + c, (back < CONV - 1) & (c < HEAD)
    latest = conv_inputs(inputs + entry * HEAD + c, old, count + back + 1 - CONV, inside, 0, HEAD, HEAD, CONV, 1)
    tl.debug_barrier()  # other threads may still be reading the old tail
    store_rows(tails + place * (CONV - 1) * HEAD, latest, back, CONV - 1, HEAD, HEAD)


@triton.jit(do_not_specialize=["layer", "layers", "most", "all_rows", "journal_slots", "journal_rows", "slots"])
def _mix(
    projected, conv, a_log, dt_bias, norm, out, matrices, tails, of_slot, pending,
    slots, inputs, keys, updates, decays, layer, layers, most, all_rows, journal_slots, journal_rows, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CONV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, SPLITS: tl.constexpr, ONE_TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Without `slots` it starts from zeros, and has no journal."""
    HEAD: tl.constexpr = 2 * DK + DV
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    head, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    q_at = head // (HEADS // KEY_HEADS) * DK
    k_at, v_at = KEY_HEADS * DK + q_at, 2 * KEY_HEADS * DK + head * DV
    split_stride = all_rows.to(tl.int64) * WIDTH
    dv = tl.arange(0, BV)[None, :]
    speed, bias = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    scale = tl.load(norm + dv, dv < DV, other=0.0).to(tl.float32)
    pdl_wait(PDL)

    start, stop = request * most, most
    projected += start * WIDTH
    out += (start * HEADS + head) * DV
    if slots is not None:
        slot = tl.load(slots + request)
        own = tl.load(of_slot + slot)
        index = (own * layers + layer) * HEADS + head
        cell, in_matrix = _cells(DK, DV, BK, BV)
        matrix = tl.load(matrices + index * DV * DK + cell, in_matrix, other=0.0)
        tail = tails + index * (CONV - 1) * HEAD
        entry = ((tl.minimum(slot, journal_slots - 1) * layers + layer) * HEADS + head) * journal_rows
        accepted = tl.load(pending + slot).to(tl.int32)
        matrix = _replay(matrix, keys, updates, decays, entry, accepted, DK, DV)
        if accepted > 0:
            tl.store(matrices + index * DV * DK + cell, matrix, in_matrix)
        tl.debug_barrier()  # the journal is written again below
    else:
        matrix, tail = tl.zeros((BV, BK), tl.float32), tails

    for first in range(0, stop, TILE):
        t = first + tl.arange(0, TILE)
        row = t[:, None]
        q, raw_q = convolve(
            projected + q_at, conv + q_at, tail, row, stop, split_stride,
            DK, BK, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
        )  # fmt: skip
        k, raw_k = convolve(
            projected + k_at, conv + k_at, tail + DK, row, stop, split_stride,
            DK, BK, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
        )  # fmt: skip
        v, raw_v = convolve(
            projected + v_at, conv + v_at, tail + 2 * DK, row, stop, split_stride,
            DV, BV, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
        )  # fmt: skip
        gates = projected + t.to(tl.int64) * WIDTH + CHANNELS
        z = load_partials(gates[:, None] + head * DV + dv, split_stride, (row < stop) & (dv < DV), SPLITS)
        beta = tl.sigmoid(load_partials(gates + HEADS * DV + head, split_stride, t < stop, SPLITS))
        a = load_partials(gates + HEADS * DV + HEADS + head, split_stride, t < stop, SPLITS) + bias
        g = tl.where(t < stop, speed * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0.0)

        # Zero times NaN is NaN, so a triangular GEMM would carry a bad row to the rows before it.
        q_size, k_size = tl.sum(q * q, 1), tl.sum(k * k, 1)
        sound = q_size + k_size + tl.sum(v * v, 1) + beta - g < float("inf")
        q = tl.where(sound[:, None], q * tl.rsqrt((q_size + 1e-6) * DK)[:, None], 0.0).to(raw_q.dtype)
        k = tl.where(sound[:, None], k * tl.rsqrt(k_size + 1e-6)[:, None], 0.0).to(raw_k.dtype)
        v = tl.where(sound[:, None], v, 0.0)
        read, u = delta_rule(matrix, q, k, v, tl.where(sound, beta, 0.0), tl.where(sound, g, 0.0))
        g = tl.where(sound, g, float("nan"))

        read = tl.trans(read)
        unspoilt = tl.cumsum(g, 0) < float("inf")
        inverse = tl.where(unspoilt, tl.rsqrt(tl.sum(read * read, 1) / DV + eps), float("nan"))
        store_rows(out, read * inverse[:, None] * scale * z * tl.sigmoid(z), row, stop, DV, HEADS * DV)
        if inputs is not None:
            store_rows(inputs + entry * HEAD, raw_q, row, stop, DK, HEAD)
            store_rows(inputs + entry * HEAD + DK, raw_k, row, stop, DK, HEAD)
            store_rows(inputs + entry * HEAD + 2 * DK, raw_v, row, stop, DV, HEAD)
            store_rows(keys + entry * DK, k, row, stop, DK, DK)
            store_rows(updates + entry * DV, tl.trans(u), row, stop, DV, DV)
            tl.store(decays + entry + t, g, t < stop)
        if not ONE_TILE:
            matrix = advanced(matrix, k, u, g)


@triton.jit(do_not_specialize=["heads", "journal_rows"])
def _take_snapshots(
    counts, matrices, tails, of_slot, mark_positions, mark_states, slots, lengths, inputs, keys, updates, decays,
    heads, journal_rows,
    DK: tl.constexpr, DV: tl.constexpr, CONV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Most steps pass no mark, so a few programs share the `heads` of all layers, and mostly end at once."""
    request = tl.program_id(1)
    pdl_wait(PDL)
    slot, count = tl.load(slots + request), tl.load(counts + request).to(tl.int32)
    own, length = tl.load(of_slot + slot), tl.load(lengths + slot)
    cell, in_matrix = _cells(DK, DV, BK, BV)
    stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, 0, -1, MARKS)
    while served < MARKS:
        for head in range(tl.program_id(0), heads, tl.num_programs(0)):
            entry = (slot * heads + head) * journal_rows
            matrix = tl.load(matrices + (own * heads + head) * DV * DK + cell, in_matrix, other=0.0)
            matrix = _replay(matrix, keys, updates, decays, entry, stop, DK, DV)
            tl.store(matrices + (place * heads + head) * DV * DK + cell, matrix, in_matrix)
            _save_tail(tails, inputs, own * heads + head, place * heads + head, entry, stop, 2 * DK + DV, CONV, BT, BH)
        stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, stop, served, MARKS)


@triton.jit(do_not_specialize=["journal_rows"])
def _advance_tails(
    counts, tails, of_slot, pending, slots, inputs, journal_rows,
    HEAD: tl.constexpr, CONV: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, heads, request = tl.program_id(0), tl.num_programs(0), tl.program_id(1)  # heads of all layers
    pdl_wait(PDL)
    slot, count = tl.load(slots + request), tl.load(counts + request)
    if head == 0:
        tl.store(pending + slot, count)
    if count > 0:
        own, entry = tl.load(of_slot + slot) * heads + head, (slot * heads + head) * journal_rows
        _save_tail(tails, inputs, own, own, entry, count.to(tl.int32), HEAD, CONV, BT, BH)


@triton.jit(do_not_specialize_on_alignment=["places", "sources"])
def _copy_states(pool, places, sources, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    place, source = tl.load(places + tl.program_id(1)), tl.load(sources + tl.program_id(1))
    if place != source:
        n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(pool + source * SIZE + n, n < tl.where(source > 0, SIZE, 0), other=0.0)
        tl.store(pool + place * SIZE + n, x, n < SIZE)


def _sizes(key_dim: int, value_dim: int, conv_size: int) -> dict[str, int]:
    wide, tall = max(16, next_power_of_2(key_dim)), max(16, next_power_of_2(value_dim))
    return {
        "DK": key_dim, "DV": value_dim, "CONV": conv_size,
        "BK": wide, "BV": tall,
        "num_warps": 8 if tall >= 128 else 4, "num_stages": 1,
    }  # fmt: skip


def _launch(
    projected: Tensor,
    weights: DeltaWeights,
    layer: int,
    states: States | None,
    rows: Rows | None,
    journal: Journal | None,
    requests: int,
    most: int,
) -> Tensor:
    shape, (splits, all_rows, _) = weights.shape, projected.shape
    out = weights.conv.new_empty(all_rows, shape.value_heads * shape.value_dim)
    cache: tuple[Tensor | None, ...]
    if states and rows:
        cache = states.matrices, states.tails, states.of_slot, states.pending, rows.slots.contiguous()
    else:
        cache = None, weights.conv.new_zeros(shape.conv_size - 1, shape.head_channels), None, None, None
    _mix[shape.value_heads, requests](
        projected.contiguous(), weights.conv.permute(2, 1, 0).contiguous(),
        weights.a_log, weights.dt_bias, weights.norm, out, *cache, *(journal or [None] * 4),
        layer, states.matrices.shape[1] if states else 1, most, all_rows,
        len(journal.decays) if journal else 0, journal.decays.shape[3] if journal else 0, weights.eps,
        KEY_HEADS=shape.key_heads, HEADS=shape.value_heads,
        SPLITS=splits, ONE_TILE=journal is not None and most <= TILE.value,
        **_sizes(shape.key_dim, shape.value_dim, shape.conv_size), **pdl_options(out.device),
    )  # fmt: skip
    return out


def verify_blocks(
    projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows, journal: Journal
) -> Tensor:
    return _launch(projected, weights, layer, states, rows, journal, len(rows.slots), rows.max_rows)


def scan_sequences(projected: Tensor, weights: DeltaWeights, sequences: int) -> Tensor:
    return _launch(projected, weights, 0, None, None, None, sequences, projected.shape[1] // sequences)


def commit_blocks(counts: Tensor, states: States, rows: Rows, journal: Journal) -> None:
    _, layers, heads, value_dim, key_dim = states.matrices.shape
    counts, slots, journal_rows = counts.contiguous(), rows.slots.contiguous(), journal.decays.shape[3]
    kept, channels = states.tails.shape[3:]
    shared = {"BT": next_power_of_2(kept), "BH": next_power_of_2(channels), **pdl_options(counts.device)}
    _take_snapshots[min(layers * heads, sm_count(counts.device)), len(counts)](
        counts, states.matrices, states.tails, states.of_slot, states.mark_positions, states.mark_states,
        slots, rows.lengths, *journal, layers * heads, journal_rows, MARKS=states.mark_states.shape[1],
        **_sizes(key_dim, value_dim, kept + 1), **shared,
    )  # fmt: skip
    _advance_tails[layers * heads, len(counts)](
        counts, states.tails, states.of_slot, states.pending, slots, journal.inputs, journal_rows,
        HEAD=channels, CONV=kept + 1, num_warps=2, **shared,
    )  # fmt: skip


def copy_states(pool: Tensor, places: Tensor, sources: Tensor) -> None:
    size = pool.stride(0)
    _copy_states[cdiv(size, 4096), len(places)](
        pool, places.contiguous(), sources.contiguous(), SIZE=size, BLOCK=4096, **pdl_options(pool.device)
    )
