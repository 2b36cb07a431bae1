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
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait, shared_bytes, sm_count
from dflash.ops.kernels.ragged import ragged_tile

MAX_SPLITS = 16
FIXED_SPLITS = 8  # a batch-invariant pass cannot let the batch choose the number of splits


@triton.jit
def _load_kv(keys, values, pages, kv_head, base, held, KV_HEADS, DIM, PAGE, BN, BD):
    """Loads `BN` keys from number `base`, and their values. Without `held`, all of them exist."""
    key, d = tl.arange(0, BN), tl.arange(0, BD)[None, :]
    if BN % PAGE == 0:  # every tile then has the same offsets in its pages
        pages += base // PAGE
    else:
        key += base
    page = tl.load(pages + key // PAGE) if held is None else tl.load(pages + key // PAGE, held, other=0)
    at = (page.to(tl.int64) * (PAGE * KV_HEADS * DIM) + (key % PAGE * KV_HEADS + kv_head) * DIM)[:, None] + d
    if held is None:
        k, v = tl.load(keys + at), tl.load(values + at)
    else:
        live = held[:, None] & (d < DIM)
        k, v = tl.load(keys + at, live, other=0.0), tl.load(values + at, live, other=0.0)
    return k, v


@triton.jit
def _online_softmax(scores, v, scale, top, mass, acc):
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    decay = tl.exp2(top - new_top)
    mass = mass * decay + tl.sum(weights, 1)
    return new_top, mass, tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["requests", "tiles_each", "table_stride"])
def _attend(
    q, keys, values, out, lse, slots, starts, lengths, table, ancestors, requests, tiles_each, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, SPLITS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
    WORLD: tl.constexpr, RANK: tl.constexpr, INTERLEAVE: tl.constexpr, UNMASKED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`tiles_each` is 0 where the requests' rows differ in number."""
    pdl_wait(PDL)
    number = tl.num_programs(0) // KV_HEADS - 1 - tl.program_id(0) // KV_HEADS  # tiles with most keys start first
    if tiles_each > 0:
        request, tile = number // tiles_each, number % tiles_each
    else:
        request, tile = ragged_tile(starts, requests, number, GROUP, BM)
    first, kv_head, split = tile * BM, tl.program_id(0) % KV_HEADS, tl.program_id(1)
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
    pages = table + slot * table_stride
    masked_from = begin // BN + split
    if UNMASKED:  # most of a long context is seen by all rows of the tile, and is left to the second loop
        seen_by_all = cached + (first // GROUP if CAUSAL and ancestors is None else 0)
        masked_from += (seen_by_all // BN - split + SPLITS - 1) // SPLITS * SPLITS
    for base in tl.range(masked_from * BN, end, SPLITS * BN, num_stages=1 if UNMASKED else None):
        key = base + tl.arange(0, BN)
        held = key < end
        if WINDOW:
            held &= key >= begin
        k, v = _load_kv(keys, values, pages, kv_head, base, held, KV_HEADS, DIM, PAGE, BN, BD)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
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
        top, mass, acc = _online_softmax(tl.where(seen, scores, float("-inf")), v, scale, top, mass, acc)
    if UNMASKED:  # this loop comes last, so that few values stay in registers across it
        for base in range(split * BN, seen_by_all // BN * BN, SPLITS * BN):
            k, v = _load_kv(keys, values, pages, kv_head, base, None, KV_HEADS, DIM, PAGE, BN, BD)
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
            top, mass, acc = _online_softmax(scores, v, scale, top, mass, acc)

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


def _tiling(q: Tensor, kv_heads: int, rows: Rows) -> dict[str, int]:
    """Blocks are bound by reading the keys, and prompts by arithmetic. `BN` decides the sums' bits, and `BM` not."""
    count, heads, dim = q.shape
    wide, lanes = q.element_size() * dim > 256, rows.max_rows * heads // kv_heads
    usual = {"BM": 32 if wide else 64, "BN": 32 if wide else 64, "num_stages": 3}
    if q.element_size() * dim > 512:  # float32 heads of 256 must fit the shared memory of a consumer card
        return usual | {"BM": 16, "BN": 16, "num_stages": 2}
    if rows.batch_invariant:
        return usual
    if rows.uniform and lanes <= 16:
        return usual | {"BM": 16}
    if q.dtype == torch.float32:
        return usual
    large_tiles = count * heads // 128
    if not wide and not rows.uniform and large_tiles >= 1.5 * sm_count(q.device):
        # With so few registers two programs share an SM, and one's softmax runs beside the other's GEMMs.
        return {"BM": 128, "BN": 64, "num_stages": 2, "num_warps": 8, "maxnreg": 128}
    if wide and not rows.uniform and large_tiles >= 0.75 * sm_count(q.device) and shared_bytes(q.device) > 192 * 1024:
        return {"BM": 128, "BN": 64, "num_stages": 2, "num_warps": 8}
    return usual | {"BM": 64, "num_stages": 2} if wide and lanes > 32 else usual


def attend(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, in_parts: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the result; or each split's, `[rows, heads, splits, dim]`, with its log-sum-exp to base 2."""
    (count, heads, dim), kv_heads, requests, layout = q.shape, cache.shape[2], len(rows.slots), rows.layout
    tiling = _tiling(q, kv_heads, rows)
    lanes, tile = rows.max_rows * heads // kv_heads, tiling["BM"]
    tiles_each = cdiv(lanes, tile) if rows.uniform else 0
    tiles = requests * tiles_each or cdiv(count * heads // kv_heads, tile)
    spare = 0 if rows.uniform else requests - 1  # a request may end inside a tile
    room = 2 * sm_count(q.device) // (tiles * kv_heads)
    splits = min(MAX_SPLITS, next_power_of_2(room + 1) // 2) if room else 1
    if tile == 128:  # there are enough of these, and merging so many rows would cost more than it gains
        splits = 1
    splits = FIXED_SPLITS if rows.batch_invariant else splits

    lse = q.new_empty(count, heads, splits, dtype=torch.float32) if splits > 1 or in_parts else None
    dtype = torch.float32 if in_parts else q.dtype
    parts = q.new_empty(count, heads * dim) if lse is None else q.new_empty(count, heads, splits, dim, dtype=dtype)
    shared = {"DIM": dim, "SPLITS": splits, "BD": max(16, next_power_of_2(dim)), **pdl_options(q.device)}
    shared |= {"WORLD": layout.world, "RANK": layout.rank, "INTERLEAVE": layout.interleave}
    # Two loops could round differently, and which one takes a key depends on the chunks.
    unmasked = shared["BD"] == dim and layout.world == 1 and not mask.window and not rows.batch_invariant
    _attend[(tiles + spare) * kv_heads, splits](
        q, cache[0], cache[1], parts, lse, rows.slots, rows.starts, rows.lengths, rows.table, mask.ancestors,
        requests, tiles_each, rows.table.stride(0), dim**-0.5 * math.log2(math.e),
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, PAGE=rows.layout.kernel_page_size, CAUSAL=mask.causal,
        WINDOW=mask.window or 0, UNMASKED=unmasked, **tiling, **shared,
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
