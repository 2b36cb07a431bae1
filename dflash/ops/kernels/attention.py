"""Paged attention. A tile holds a few rows times the query heads of one K/V head.

When there are too few tiles to fill the GPU, the keys are split over several programs, tile by tile (split-KV, as in
FlashDecoding), and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.attention import Mask
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, sm_count

MAX_SPLITS = 16
FIXED_SPLITS = 8  # a batch-invariant pass cannot let the batch choose the number of splits


@triton.jit
def _ragged_tile(starts, requests, number, GROUP, BM):
    """A tile's request, and its place in that. Request `r`'s tiles begin at `starts[r] * GROUP // BM + r`."""
    low, high = requests * 0, requests
    while low + 1 < high:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) * GROUP // BM + middle <= number
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, number - (tl.load(starts + low) * GROUP // BM).to(tl.int32) - low


@triton.jit(do_not_specialize=["requests", "tiles_each", "table_stride"])
def _attend(
    q, keys, values, out, lse, slots, starts, lengths, table, ancestors, requests, tiles_each, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, SPLITS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
    WORLD: tl.constexpr, RANK: tl.constexpr, INTERLEAVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`tiles_each` is 0 where the requests' rows differ in number."""
    pdl_wait(PDL)
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # a request's tiles with most keys start first
    if tiles_each > 0:
        request, tile = number // tiles_each, number % tiles_each
    else:
        request, tile = _ragged_tile(starts, requests, number, GROUP, BM)
    first, kv_head, split = tile * BM, tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start).to(tl.int32)
    slot = tl.load(slots + request)
    if first >= count * GROUP:
        return
    cached = tl.load(lengths + slot).to(tl.int32)
    end = cached + count
    if CAUSAL:
        end = tl.minimum(end, cached + (first + BM - 1) // GROUP + 1)
    if WORLD > 1:  # from here on, keys are counted among this rank's own
        rest = end % (WORLD * INTERLEAVE) - RANK * INTERLEAVE
        end = end // (WORLD * INTERLEAVE) * INTERLEAVE + tl.minimum(tl.maximum(rest, 0), INTERLEAVE)
    begin = 0
    if WINDOW:
        begin = tl.maximum(cached - WINDOW + 1, 0)

    lane = first + tl.arange(0, BM)
    row = lane // GROUP
    real = row < count
    head = (start + row) * (KV_HEADS * GROUP) + kv_head * GROUP + lane % GROUP  # counts over all rows
    d = tl.arange(0, BD)[None, :]
    queries = tl.load(q + head[:, None] * DIM + d, real[:, None] & (d < DIM), other=0.0)
    if ancestors is not None:
        bits = tl.load(ancestors + start + row, real, other=0)

    top = tl.full((BM,), -1e30, tl.float32)  # finite, so that a tile with no key to see changes nothing
    mass = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, BD), tl.float32)
    for base in range((begin // BN + split) * BN, end, SPLITS * BN):
        key = base + tl.arange(0, BN)
        held = key < end
        if WINDOW:
            held &= key >= begin
        page = tl.load(table + slot * table_stride + key // PAGE, held, other=0).to(tl.int64)
        at = ((page * PAGE + key % PAGE) * KV_HEADS + kv_head)[:, None] * DIM + d
        live = held[:, None] & (d < DIM)
        k = tl.load(keys + at, live, other=0.0)
        v = tl.load(values + at, live, other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if WORLD > 1:
            key = (key // INTERLEAVE * WORLD + RANK) * INTERLEAVE + key % INTERLEAVE
        column = (key - cached)[None, :]
        seen = held[None, :]
        if WINDOW:
            seen &= tl.abs(column - row[:, None]) < WINDOW
        if ancestors is not None:
            seen &= (column < 0) | ((bits[:, None] >> (column & 63).to(tl.int64)) & 1 != 0)
        elif CAUSAL:
            seen &= column <= row[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        top = new_top

    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    place = head * SPLITS + split
    if lse is not None:
        tl.store(lse + place, tl.where(empty, float("-inf"), top + tl.log2(mass)), real)
        real &= ~empty
    tl.store(out + place[:, None] * DIM + d, acc / mass[:, None], real[:, None] & (d < DIM))


@triton.jit
def _merge(parts, lse, out, DIM: tl.constexpr, SPLITS: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr):
    """One program for each head of each row. A split that saw no key wrote nothing but an `lse` of -inf."""
    pdl_wait(PDL)
    head = tl.program_id(0).to(tl.int64)
    place = head * SPLITS + tl.arange(0, SPLITS)
    d = tl.arange(0, BD)
    logs = tl.load(lse + place)
    part = tl.load(parts + place[:, None] * DIM + d[None, :], d[None, :] < DIM, other=0.0).to(tl.float32)
    part = tl.where((logs == float("-inf"))[:, None], 0.0, part)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + d, tl.sum(part * weights[:, None], 0) / tl.sum(weights), d < DIM)


def _key_tiles(wide: bool) -> dict[str, int]:
    return {"BN": 32 if wide else 64, "num_stages": 3}


def attend(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, in_parts: bool) -> tuple[Tensor, Tensor | None]:
    """The result; or each split's, `[rows, heads, splits, dim]`, with its log-sum-exp to base 2."""
    (count, heads, dim), kv_heads, requests, layout = q.shape, cache.shape[2], len(rows.slots), rows.layout
    lanes, wide = rows.max_rows * heads // kv_heads, q.element_size() * dim > 256
    tile = 16 if rows.uniform and lanes <= 16 and not rows.batch_invariant else 32 if wide else 64
    tiles_each = cdiv(lanes, tile) if rows.uniform else 0
    tiles = requests * tiles_each or cdiv(count * heads // kv_heads, tile)
    spare = 0 if rows.uniform else requests - 1  # a request may end inside a tile
    room = 2 * sm_count(q.device) // (tiles * kv_heads)
    splits = min(MAX_SPLITS, next_power_of_2(room + 1) // 2) if room else 1
    splits = FIXED_SPLITS if rows.batch_invariant else splits

    lse = q.new_empty(count, heads, splits, dtype=torch.float32) if splits > 1 or in_parts else None
    dtype = torch.float32 if in_parts else q.dtype
    parts = q.new_empty(count, heads * dim) if lse is None else q.new_empty(count, heads, splits, dim, dtype=dtype)
    shared = {"DIM": dim, "SPLITS": splits, "BD": max(16, next_power_of_2(dim)), **pdl_options(q.device)}
    shared |= {"WORLD": layout.world, "RANK": layout.rank, "INTERLEAVE": layout.interleave}
    _attend[tiles + spare, kv_heads, splits](
        q, cache[0], cache[1], parts, lse, rows.slots, rows.starts, rows.lengths, rows.table, mask.ancestors,
        requests, tiles_each, rows.table.stride(0), dim**-0.5 * math.log2(math.e),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, PAGE=rows.layout.kernel_page_size, CAUSAL=mask.causal,
        WINDOW=mask.window or 0, BM=tile, **_key_tiles(wide), **shared,
    )  # fmt: skip
    return parts, lse


def paged_attention(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, max_keys: int) -> Tensor:
    parts, lse = attend(q, cache, rows, mask, in_parts=False)
    if lse is None:
        return parts
    count, heads, splits, dim = parts.shape
    out = q.new_empty(count, heads * dim)
    sizes = {"DIM": dim, "SPLITS": splits, "BD": max(16, next_power_of_2(dim))}
    _merge[(count * heads,)](parts, lse, out, num_warps=1, **sizes, **pdl_options(q.device))
    return out
