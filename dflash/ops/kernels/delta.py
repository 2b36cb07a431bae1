"""Gated DeltaNet for a step's blocks. One program holds one value head's matrix in registers."""

import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, Journal, States
from dflash.ops.kernels.delta_prefill import scan_chunks as scan_chunks  # the op's kernel is sought here
from dflash.ops.kernels.delta_solve import head_sizes, solve_tiles
from dflash.ops.kernels.delta_tile import advanced, conv_inputs, next_save, run_tile, store_rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count
from dflash.ops.kernels.norm import load_partials

TILE = tl.constexpr(16)


@triton.jit
def _matrix_cells(DK, DV, BD):
    v, k = tl.arange(0, BD)[:, None], tl.arange(0, BD)[None, :]
    return v * DK + k, (v < DV) & (k < DK)


@triton.jit
def _replay_tile(matrix, keys, updates, decays, entry, count, DK, DV):
    t, d = tl.arange(0, TILE), tl.arange(0, matrix.shape[0])
    k = tl.load(keys + (entry + t[:, None]) * DK + d[None, :], (t[:, None] < count) & (d[None, :] < DK), other=0.0)
    u = tl.load(updates + (entry + t[:, None]) * DV + d[None, :], (t[:, None] < count) & (d[None, :] < DV), other=0.0)
    g = tl.load(decays + entry + t, t < count, other=0.0)
    return advanced(matrix, k, tl.trans(u), tl.cumsum(g, 0), tl.sum(g))


@triton.jit
def _replay(matrix, keys, updates, decays, entry, count, DK, DV, ONE_TILE: tl.constexpr):
    """Applies the journal's `count` rows from `entry`."""
    if ONE_TILE:
        matrix = _replay_tile(matrix, keys, updates, decays, entry, count, DK, DV)
    else:
        for first in range(0, count, TILE):
            matrix = _replay_tile(matrix, keys, updates, decays, entry + first, count - first, DK, DV)
    return matrix


@triton.jit
def _save_tail(tails, inputs, source, place, entry, count, HEAD, CONV, BT, BH):
    """Writes tail number `place`, as tail number `source` is after the journal's `count` rows from `entry`."""
    back, c = tl.arange(0, BT)[:, None], tl.arange(0, BH)[None, :]
    old, inside = tails + source * (CONV - 1) * HEAD + c, (back < CONV - 1) & (c < HEAD)
    latest = conv_inputs(inputs + entry * HEAD + c, old, count + back + 1 - CONV, inside, 0, HEAD, HEAD, CONV, 1)
    tl.debug_barrier()  # other threads may still be reading the old tail
    store_rows(tails + place * (CONV - 1) * HEAD, latest, back, CONV - 1, HEAD, HEAD)


@triton.jit(do_not_specialize=["layer", "layers", "each", "all_rows", "journal_slots", "journal_rows", "slots"])
def _mix(
    projected, norm, out, mixed, solvers, scores, tile_decays, matrices, of_slot, pending, slots,
    keys, updates, decays, layer, layers, each, all_rows, journal_slots, journal_rows, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BD: tl.constexpr,
    SPLITS: tl.constexpr, ONE_TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Without `slots` it starts from zeros, and has no journal. With `ONE_TILE`, the whole journal is one tile."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    head, request = tl.program_id(0), tl.program_id(1)
    if slots is not None:
        slot = tl.load(slots + request)
        cell, in_matrix = _matrix_cells(DK, DV, BD)
        matrices += ((tl.load(of_slot + slot) * layers + layer) * HEADS + head) * DV * DK
        entry = ((tl.minimum(slot, journal_slots - 1) * layers + layer) * HEADS + head) * journal_rows
        accepted = tl.load(pending + slot).to(tl.int32)
        matrix = tl.load(matrices + cell, in_matrix, other=0.0)
        matrix = _replay(matrix, keys, updates, decays, entry, accepted, DK, DV, ONE_TILE)
        tl.store(matrices + cell, matrix, in_matrix & (accepted > 0))
        tl.debug_barrier()  # the journal is written again below
    else:
        matrix = tl.zeros((BD, BD), tl.float32)
    pdl_wait(PDL)

    start, dv = request.to(tl.int64) * each, tl.arange(0, BD)[None, :]
    tiles = 1 if ONE_TILE else tl.cdiv(each, TILE)
    for tile in range(tiles):
        number, t = request * tiles + tile, tl.arange(0, TILE) + tile * TILE
        row = t[:, None]
        gates = projected + (start + row) * WIDTH + CHANNELS + head * DV + dv
        z = load_partials(gates, all_rows.to(tl.int64) * WIDTH, (row < each) & (dv < DV), SPLITS)
        read, u, k, decayed = run_tile(
            matrix, mixed, solvers, scores, tile_decays, number, head, 0, KEY_HEADS, HEADS, TILE
        )
        if slots is not None:
            store_rows(keys + entry * DK, k, row, each, DK, DK)
            store_rows(updates + entry * DV, tl.trans(u), row, each, DV, DV)
            g = tl.load(tile_decays + (2 * (number * HEADS + head) + 1) * TILE + tl.arange(0, TILE))
            tl.store(decays + entry + t, g, t < each)
        read = tl.trans(read)
        read *= tl.rsqrt(tl.sum(read * read, 1) / DV + eps)[:, None] * tl.load(norm + dv, dv < DV, other=0.0)
        store_rows(out + (start * HEADS + head) * DV, read * z * tl.sigmoid(z), row, each, DV, HEADS * DV)
        if not ONE_TILE:
            matrix = advanced(
                matrix, k, u, decayed, tl.load(tile_decays + (2 * (number * HEADS + head) + 1) * TILE - 1)
            )


@triton.jit(do_not_specialize=["heads", "journal_rows"])
def _take_snapshots(
    counts, matrices, tails, of_slot, mark_positions, mark_states, slots, lengths, inputs, keys, updates, decays,
    heads, journal_rows,
    DK: tl.constexpr, DV: tl.constexpr, CONV: tl.constexpr,
    BD: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Most steps pass no mark, so a few programs share the `heads` of all layers, and mostly end at once."""
    request = tl.program_id(1)
    pdl_wait(PDL)
    slot, count = tl.load(slots + request), tl.load(counts + request).to(tl.int32)
    own, length = tl.load(of_slot + slot), tl.load(lengths + slot)
    cell, in_matrix = _matrix_cells(DK, DV, BD)
    stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, 0, -1, MARKS)
    while served < MARKS:
        for head in range(tl.program_id(0), heads, tl.num_programs(0)):
            entry = (slot * heads + head) * journal_rows
            matrix = tl.load(matrices + (own * heads + head) * DV * DK + cell, in_matrix, other=0.0)
            matrix = _replay(matrix, keys, updates, decays, entry, stop, DK, DV, False)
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


def _matrix_options(width: int, crowded: bool = False) -> dict[str, int]:
    """With four warps a program is slower, but two share an SM, and one's loads run beside the other's GEMMs."""
    return {"num_warps": 8 if width >= 128 and not crowded else 4, "num_stages": 1}


def _launch(
    projected: Tensor,
    weights: DeltaWeights,
    requests: int,
    layer: int = 0,
    cache: tuple[States, Rows] | None = None,
    journal: Journal | None = None,
) -> Tensor:
    shape, (splits, all_rows, _), projected = weights.shape, projected.shape, projected.contiguous()
    solved = solve_tiles(projected, weights, TILE.value, requests, layer, cache, journal)
    out, sizes = weights.conv.new_empty(all_rows, shape.value_heads * shape.value_dim), head_sizes(shape)
    stored: list[Tensor | None] = [None] * 7
    journal_slots = layers = journal_rows = 0
    if cache and journal:
        states, rows = cache
        stored = [states.matrices, states.of_slot, states.pending, rows.slots.contiguous(), *journal[1:]]
        journal_slots, layers, _, journal_rows = journal.decays.shape
    crowded = out.element_size() == 2 and shape.value_heads * requests > sm_count(out.device)
    _mix[shape.value_heads, requests](
        projected, weights.norm, out, *solved, *stored,
        layer, layers, all_rows // requests, all_rows, journal_slots, journal_rows, weights.eps,
        SPLITS=splits, ONE_TILE=0 < journal_rows <= TILE.value,
        **sizes, **_matrix_options(sizes["BD"], crowded), **pdl_options(out.device),
    )  # fmt: skip
    return out


def verify_blocks(
    projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows, journal: Journal
) -> Tensor:
    return _launch(projected, weights, len(rows.slots), layer, (states, rows), journal)


def scan_sequences(projected: Tensor, weights: DeltaWeights, sequences: int) -> Tensor:
    return _launch(projected, weights, sequences)


def commit_blocks(counts: Tensor, states: States, rows: Rows, journal: Journal) -> None:
    _, layers, heads, value_dim, key_dim = states.matrices.shape
    counts, slots, journal_rows = counts.contiguous(), rows.slots.contiguous(), journal.decays.shape[3]
    kept, channels = states.tails.shape[3:]
    width = max(16, next_power_of_2(max(key_dim, value_dim)))
    shared = {"BT": next_power_of_2(kept), "BH": next_power_of_2(channels), **pdl_options(counts.device)}
    _take_snapshots[min(layers * heads, sm_count(counts.device)), len(counts)](
        counts, states.matrices, states.tails, states.of_slot, states.mark_positions, states.mark_states,
        slots, rows.lengths, *journal, layers * heads, journal_rows, MARKS=states.mark_states.shape[1],
        DK=key_dim, DV=value_dim, CONV=kept + 1, BD=width, **_matrix_options(width), **shared,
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
