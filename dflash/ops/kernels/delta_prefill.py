"""Gated DeltaNet's prefill in its chunked form, which fills the GPU with a single prompt.

Within a tile of rows, the updates are `u = U - W S^T`, where `U` and `W` do not depend on the state `S`. So a first
kernel solves all tiles' triangular systems at once. The second walks the tiles in order with four small GEMMs each, and
splits a head's value channels over programs. The third norms and gates what that one read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.delta import DeltaWeights, States
from dflash.ops.kernels.delta_tile import conv_inputs, convolve, inverse_of_unit_triangle, next_save, store_rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.norm import load_partials
from dflash.ops.kernels.ragged import first_tile, ragged_tile


class _Solved(NamedTuple):
    """What the first kernel leaves, each `[tiles, heads, rows of a tile, ...]` and padded with zeros."""

    queries: Tensor  # normed, for each key head
    keys: Tensor
    w: Tensor
    u: Tensor
    scores: Tensor  # of a row's query with the keys up to its own, decayed
    decays: Tensor  # summed from the tile's start, in float32; NaN from a row that is not finite


@triton.jit
def _grid(index, ROWS, COLUMNS):
    """Returns the offsets of matrix number `index` in an array of such."""
    return (
        index.to(tl.int64) * (ROWS * COLUMNS) + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    )


@triton.jit(do_not_specialize=["layer", "layers", "requests", "all_rows", "slots", "starts"])
def _solve_tiles(
    projected, conv, a_log, dt_bias, tails, of_slot, slots, starts, queries, keys, ws, us, scores, decays,
    layer, layers, requests, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CONV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, PRECISION: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    HEAD: tl.constexpr = 2 * DK + DV
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    head, number = tl.program_id(0), tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    pdl_wait(PDL)
    request, tile = ragged_tile(starts, requests, number, 1, ROWS)
    start = tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start).to(tl.int32)
    if tile * ROWS >= count:
        return
    projected += start * WIDTH
    tail = tails + ((tl.load(of_slot + tl.load(slots + request)) * layers + layer) * HEADS + head) * (CONV - 1) * HEAD
    split_stride = all_rows.to(tl.int64) * WIDTH
    t = tile * ROWS + tl.arange(0, ROWS)
    q_at, k_at, v_at = key_head * DK, (KEY_HEADS + key_head) * DK, 2 * KEY_HEADS * DK + head * DV
    dtype = tails.dtype.element_ty

    # Zero times NaN is NaN, so a triangular GEMM would carry a bad row to the rows before it.
    q, _ = convolve(
        projected + q_at, conv + q_at, tail, t[:, None], count, split_stride,
        DK, BK, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
    )  # fmt: skip
    q_size = tl.sum(q * q, 1)
    q = tl.where((q_size < float("inf"))[:, None], q * tl.rsqrt((q_size + 1e-6) * DK)[:, None], 0.0).to(dtype)
    k, _ = convolve(
        projected + k_at, conv + k_at, tail + DK, t[:, None], count, split_stride,
        DK, BK, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
    )  # fmt: skip
    k_size = tl.sum(k * k, 1)
    k = tl.where((k_size < float("inf"))[:, None], k * tl.rsqrt(k_size + 1e-6)[:, None], 0.0).to(dtype)
    if head % (HEADS // KEY_HEADS) == 0:
        tl.store(queries + _grid(number * KEY_HEADS + key_head, ROWS, BK), q)
        tl.store(keys + _grid(number * KEY_HEADS + key_head, ROWS, BK), k)
    v, _ = convolve(
        projected + v_at, conv + v_at, tail + 2 * DK, t[:, None], count, split_stride,
        DV, BV, WIDTH, HEAD, CHANNELS, CONV, SPLITS,
    )  # fmt: skip
    gates = projected + t.to(tl.int64) * WIDTH + CHANNELS + HEADS * DV + head
    beta = tl.sigmoid(load_partials(gates, split_stride, t < count, SPLITS))
    a = load_partials(gates + HEADS, split_stride, t < count, SPLITS) + tl.load(dt_bias + head).to(tl.float32)
    speed = -tl.exp(tl.load(a_log + head).to(tl.float32))
    g = tl.where(t < count, speed * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0.0)
    sound = q_size + k_size + tl.sum(v * v, 1) + beta - g < float("inf")
    v, beta = tl.where(sound[:, None], v, 0.0).to(dtype), tl.where(sound, beta, 0.0)
    decayed = tl.cumsum(tl.where(sound, g, 0.0), 0)

    index, i, j = number * HEADS + head, tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    spoilt = tl.cumsum((~sound).to(tl.int32), 0) > 0
    tl.store(decays + index.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.where(spoilt, float("nan"), decayed))
    between = tl.exp(tl.where(j <= i, decayed[:, None] - decayed[None, :], float("-inf")))
    tl.store(scores + _grid(index, ROWS, ROWS), tl.dot(q, tl.trans(k), input_precision="ieee") * between)
    overlaps = tl.where(j < i, tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[:, None], 0.0)
    solver = inverse_of_unit_triangle(overlaps, PRECISION) * beta[None, :]
    tl.store(us + _grid(index, ROWS, BV), tl.dot(solver.to(dtype), v, input_precision="ieee"))
    solver *= tl.exp(decayed)[None, :]
    tl.store(ws + _grid(index, ROWS, BK), tl.dot(solver.to(dtype), k, input_precision="ieee"))


@triton.jit
def _run_tile(state, queries, keys, ws, us, scores, decays, reads, index, key_index, stop, ROWS, BK, BV):
    """Stores what a tile's rows read of `state` `[key channels, some value channels]`, and returns the state after the
    first `stop` of them. `us` and `reads` point at those value channels."""
    row = tl.arange(0, ROWS)
    own = index.to(tl.int64) * (ROWS * BV) + row[:, None] * BV + tl.arange(0, state.shape[1])[None, :]
    w = tl.load(ws + _grid(index, ROWS, BK))
    rounded = state.to(w.dtype)
    u = tl.load(us + own).to(tl.float32) - tl.dot(w, rounded, input_precision="ieee")
    decayed = tl.load(decays + index.to(tl.int64) * ROWS + row)
    whole = tl.load(decays + index.to(tl.int64) * ROWS + stop - 1)
    read = tl.dot(tl.load(queries + _grid(key_index, ROWS, BK)), rounded, input_precision="ieee")
    read *= tl.exp(decayed)[:, None]
    read = tl.dot(tl.load(scores + _grid(index, ROWS, ROWS)), u.to(w.dtype), read, input_precision="ieee")
    tl.store(reads + own, read)
    faded = tl.where((row < stop)[:, None], u * tl.exp(whole - decayed)[:, None], 0.0).to(w.dtype)
    k = tl.load(keys + _grid(key_index, ROWS, BK))
    return tl.dot(tl.trans(k), faded, state * tl.exp(whole), input_precision="ieee")


@triton.jit(do_not_specialize=["layer", "layers", "all_rows", "slots", "starts"])
def _scan_tiles(
    projected, matrices, tails, of_slot, mark_positions, mark_states, slots, starts, lengths,
    queries, keys, ws, us, scores, decays, reads, layer, layers, all_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CONV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
    PART: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, MARKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program holds `PART` value channels of one head's state. The head's first program also saves its tail."""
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
    dk, dv = tl.arange(0, BK)[:, None], part + tl.arange(0, PART)[None, :]
    cell, in_matrix = dv * DK + dk, (dk < DK) & (dv < DV)
    state = tl.load(matrices + ((own * layers + layer) * HEADS + head) * DV * DK + cell, in_matrix, other=0.0)

    done, served = 0, -1
    while served < MARKS:
        stop, served, place = next_save(mark_positions, mark_states, slot, length, own, count, done, served, MARKS)
        last = first + (stop - 1) // ROWS
        for tile in range(first + tl.maximum(done - 1, 0) // ROWS, last):
            state = _run_tile(
                state, queries, keys, ws, us + part, scores, decays, reads + part,
                tile * HEADS + head, tile * KEY_HEADS + key_head, ROWS, ROWS, BK, BV,
            )  # fmt: skip
        saved = _run_tile(
            state, queries, keys, ws, us + part, scores, decays, reads + part,
            last * HEADS + head, last * KEY_HEADS + key_head, (stop - 1) % ROWS + 1, ROWS, BK, BV,
        )  # fmt: skip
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
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BV: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV + 2 * HEADS
    head, number = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    request, tile = ragged_tile(starts, requests, number, 1, ROWS)
    start, end = tl.load(starts + request), tl.load(starts + request + 1)
    if start + tile * ROWS >= end:
        return
    row, dv = start + tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BV)[None, :]
    read = tl.load(reads + _grid(number * HEADS + head, ROWS, BV)).to(tl.float32)
    at = projected + row * WIDTH + CHANNELS + head * DV + dv
    z = load_partials(at, all_rows.to(tl.int64) * WIDTH, (row < end) & (dv < DV), SPLITS)
    scale = tl.load(norm + dv, dv < DV, other=0.0).to(tl.float32) * tl.rsqrt(tl.sum(read * read, 1) / DV + eps)[:, None]
    store_rows(out + head * DV, read * scale * z * tl.sigmoid(z), row, end, DV, HEADS * DV)


def _tilings(item_bytes: int, key_block: int) -> tuple[int, dict[str, int], dict[str, int]]:
    """Returns the rows of a tile, and the launch options of the first two kernels."""
    if item_bytes * key_block > 256:  # larger tiles would overrun the shared memory of smaller cards
        return 16, {"num_warps": 4, "num_stages": 1}, {"PART": 16, "num_warps": 4, "num_stages": 1}
    return 32, {"num_warps": 4, "num_stages": 1}, {"PART": 32, "num_warps": 4, "num_stages": 3}


def scan_chunks(projected: Tensor, weights: DeltaWeights, layer: int, states: States, rows: Rows) -> Tensor:
    shape, (splits, all_rows, _), requests = weights.shape, projected.shape, len(rows.slots)
    projected, slots, layers = projected.contiguous(), rows.slots.contiguous(), states.matrices.shape[1]
    heads, new = shape.value_heads, states.tails.new_empty
    wide, tall = max(16, next_power_of_2(shape.key_dim)), max(16, next_power_of_2(shape.value_dim))
    tile, solving, scanning = _tilings(states.tails.element_size(), max(wide, tall))
    scanning["PART"] = min(scanning["PART"], tall)
    tiles = cdiv(all_rows, tile) + requests - 1  # a request may end inside a tile
    solved = _Solved(
        queries=new(tiles, shape.key_heads, tile, wide),
        keys=new(tiles, shape.key_heads, tile, wide),
        w=new(tiles, heads, tile, wide),
        u=new(tiles, heads, tile, tall),
        scores=new(tiles, heads, tile, tile),
        decays=new(tiles, heads, tile, dtype=torch.float32),
    )
    # Before its norm, a read can be too small for float16.
    reads = new(tiles, heads, tile, tall, dtype=torch.bfloat16 if solved.u.dtype == torch.bfloat16 else torch.float32)
    out = new(all_rows, heads * shape.value_dim)
    shared = {"KEY_HEADS": shape.key_heads, "HEADS": heads, "DK": shape.key_dim, "DV": shape.value_dim, "BV": tall}
    shared |= {"ROWS": tile, "SPLITS": splits, **pdl_options(out.device)}
    _solve_tiles[heads, tiles](
        projected, weights.conv.permute(2, 1, 0).contiguous(), weights.a_log, weights.dt_bias,
        states.tails, states.of_slot, slots, rows.starts, *solved, layer, layers, requests, all_rows,
        CONV=shape.conv_size, BK=wide, PRECISION="ieee" if out.dtype == torch.float32 else "tf32", **solving, **shared,
    )  # fmt: skip
    _scan_tiles[tall // scanning["PART"], heads, requests](
        projected, states.matrices, states.tails, states.of_slot, states.mark_positions, states.mark_states,
        slots, rows.starts, rows.lengths, *solved, reads, layer, layers, all_rows,
        CONV=shape.conv_size, BK=wide, BT=next_power_of_2(shape.conv_size - 1), BH=next_power_of_2(shape.head_channels),
        MARKS=states.mark_states.shape[1], **scanning, **shared,
    )  # fmt: skip
    _norm_and_gate[heads, tiles](
        projected, weights.norm, reads, out, rows.starts, requests, all_rows, weights.eps, num_warps=4, **shared
    )
    return out
