"""Paged attention. A tile holds a few rows times the query heads of one K/V head.

When there are too few tiles to fill the GPU, the keys are split over several programs, tile by tile (split-KV, as in
FlashDecoding), and a second kernel merges their results.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.address import Rows
from dflash.ops.attention import Mask
from dflash.ops.fp8_kv import is_fp8
from dflash.ops.kernels.attention_tile import locate_queries
from dflash.ops.kernels.fp8_kv import from_cache
from dflash.ops.kernels.launch import (
    cdiv,
    has_fp8_casts,
    has_gluon,
    has_large_tiles,
    next_power_of_2,
    pdl_options,
    pdl_release_and_wait,
    pdl_wait,
    sm_count,
)

MAX_SPLITS = 16
FIXED_SPLITS = 8  # a batch-invariant pass cannot let the batch choose the number of splits


@triton.jit
def _load_kv(keys, values, pages, kv_head, base, held, KV_HEADS, DIM, PAGE, BN, BD, DTYPE, HAS_FP8):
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
        k, v = tl.load(keys + at, live, other=0), tl.load(values + at, live, other=0)
    return from_cache(k, DTYPE, HAS_FP8), from_cache(v, DTYPE, HAS_FP8)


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
    WORLD: tl.constexpr, RANK: tl.constexpr, INTERLEAVE: tl.constexpr, UNMASKED: tl.constexpr, HAS_FP8: tl.constexpr,
    SKIP_FIRST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    kv_head, split = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    slot, first, start, count = locate_queries(slots, starts, requests, tiles_each, KV_HEADS, GROUP, BM)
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
    if keys.dtype.element_ty == tl.uint8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # one instruction turns FP8 into that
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
        k, v = _load_kv(keys, values, pages, kv_head, base, held, KV_HEADS, DIM, PAGE, BN, BD, queries.dtype, HAS_FP8)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if WORLD > 1:
            key = (key // INTERLEAVE * WORLD + RANK) * INTERLEAVE + key % INTERLEAVE
        column = (key - cached)[None, :]
        seen = held[None, :]
        if WINDOW:
            seen &= tl.abs(column - row[:, None]) < WINDOW
        if SKIP_FIRST:
            seen &= key[None, :] >= tl.minimum(cached, 1)
        if ancestors is not None:
            seen &= (column < 0) | ((bits[:, None] >> (column & 63).to(tl.int64)) & 1 != 0)
        elif CAUSAL:
            seen &= column <= row[:, None]
        top, mass, acc = _online_softmax(tl.where(seen, scores, float("-inf")), v, scale, top, mass, acc)
    if UNMASKED:  # this loop comes last, so that few values stay in registers across it
        for base in range(split * BN, seen_by_all // BN * BN, SPLITS * BN):
            k, v = _load_kv(
                keys, values, pages, kv_head, base, None, KV_HEADS, DIM, PAGE, BN, BD, queries.dtype, HAS_FP8
            )
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
            if SKIP_FIRST:
                scores = tl.where(base + tl.arange(0, BN)[None, :] >= tl.minimum(cached, 1), scores, float("-inf"))
            top, mass, acc = _online_softmax(scores, v, scale, top, mass, acc)

    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    place = head * SPLITS + split
    if lse is not None:
        tl.store(lse + place, tl.where(empty, float("-inf"), top + tl.log2(mass)), real)
        real &= ~empty
    tl.store(out + place[:, None] * DIM + d, acc / mass[:, None], real[:, None] & (d < DIM))


@triton.jit(do_not_specialize=["heads"])
def _merge(
    parts, lse, out, heads, DIM: tl.constexpr, SPLITS: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`heads` counts over all rows. A split that saw no key has an `lse` of -inf, and wrote no result."""
    d = tl.arange(0, BD)[None, :]
    head = tl.program_id(0).to(tl.int64) * BH + tl.arange(0, BH)[:, None]
    inside = (head < heads) & (d < DIM)
    lse += tl.minimum(head, heads - 1) * SPLITS
    pdl_release_and_wait(PDL)  # so that the output projection loads its weights during attention
    top = tl.load(lse)
    for split in tl.static_range(1, SPLITS):
        top = tl.maximum(top, tl.load(lse + split))
    mass, acc = tl.zeros((BH, 1), tl.float32), tl.zeros((BH, BD), tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(tl.load(lse + split) - top)
        part = tl.load(parts + (head * SPLITS + split) * DIM + d, inside & (weight > 0), other=0.0)
        mass += weight
        acc += part.to(tl.float32) * weight
    tl.store(out + head * DIM + d, acc / mass, inside)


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
    if wide and not rows.uniform and large_tiles >= 0.75 * sm_count(q.device) and has_large_tiles(q.device):
        return {"BM": 128, "BN": 64, "num_stages": 2, "num_warps": 8}
    return usual | {"BM": 64, "num_stages": 2} if wide and lanes > 32 else usual


class _Plan(NamedTuple):
    """What both kernels are launched with, and the buffers that they fill."""

    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    constants: dict[str, int]
    parts: Tensor
    lse: Tensor | None


def _plan(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, tile: int, programs: int, in_parts: bool = False) -> _Plan:
    """Splits the keys so that there are at most as many programs as fill the GPU, which is `programs`."""
    (count, heads, dim), kv_heads, requests = q.shape, cache.shape[2], len(rows.slots)
    tiles_each = cdiv(rows.max_rows * heads // kv_heads, tile) if rows.uniform else 0
    tiles = requests * tiles_each or cdiv(count * heads // kv_heads, tile)
    spare = 0 if rows.uniform else requests - 1  # a request may end inside a tile
    room = programs // (tiles * kv_heads)
    splits = min(MAX_SPLITS, next_power_of_2(room + 1) // 2) if room else 1
    splits = FIXED_SPLITS if rows.batch_invariant else splits

    lse = q.new_empty(count, heads, splits, dtype=torch.float32) if splits > 1 or in_parts else None
    dtype = torch.float32 if in_parts else q.dtype
    parts = q.new_empty(count, heads * dim) if lse is None else q.new_empty(count, heads, splits, dim, dtype=dtype)
    arguments = (
        parts, lse, rows.slots, rows.starts, rows.lengths, rows.table, mask.ancestors,
        requests, tiles_each, rows.table.stride(0), dim**-0.5 * math.log2(math.e),
    )  # fmt: skip
    constants = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "DIM": dim, "PAGE": rows.layout.kernel_page_size}
    constants |= {"CAUSAL": mask.causal, "SPLITS": splits}
    return _Plan(((tiles + spare) * kv_heads, splits), arguments, constants, parts, lse)


def attend(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, in_parts: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the result; or each split's, `[rows, heads, splits, dim]`, with its log-sum-exp to base 2."""
    tiling, layout, width = _tiling(q, cache.shape[2], rows), rows.layout, max(16, next_power_of_2(q.shape[2]))
    # There are enough of the large tiles, and merging so many rows would cost more than it gains.
    plan = _plan(q, cache, rows, mask, tiling["BM"], 0 if tiling["BM"] == 128 else 2 * sm_count(q.device), in_parts)
    # Two loops could round differently, and which one takes a key depends on the chunks.
    unmasked = width == q.shape[2] and layout.world == 1 and not mask.window and not rows.batch_invariant
    _attend[plan.grid](
        q, cache[0], cache[1], *plan.arguments,
        BD=width, WORLD=layout.world, RANK=layout.rank, INTERLEAVE=layout.interleave, WINDOW=mask.window or 0,
        UNMASKED=unmasked, HAS_FP8=is_fp8(cache) and has_fp8_casts(q.device), **plan.constants, **tiling,
        SKIP_FIRST=mask.skip_first, **pdl_options(q.device),
    )  # fmt: skip
    return plan.parts, plan.lse


def _suits_hopper(q: Tensor, cache: Tensor, rows: Rows, mask: Mask) -> bool:
    plain = rows.layout.world == 1 and not (mask.window or mask.skip_first or rows.batch_invariant)
    widths = (128, 256) if is_fp8(cache) else (64, 128, 256)
    fits_tma = q.element_size() == 2 and q.shape[2] in widths and rows.layout.kernel_page_size % 16 == 0
    return plain and fits_tma and has_gluon(q.device)


def _attend_on_hopper(q: Tensor, cache: Tensor, rows: Rows, mask: Mask) -> tuple[Tensor, Tensor | None]:
    from dflash.ops.kernels.hopper import attention as hopper

    (count, heads, dim), sms = q.shape, sm_count(q.device)
    large = rows.max_rows * heads // cache.shape[2] > 64 and count * heads // 128 >= 0.75 * sms
    tiling = hopper.tiling(dim, large, is_fp8(cache))
    plan = _plan(q, cache, rows, mask, tiling["BM"], sms)
    hopper._attend[plan.grid](
        q, *hopper.in_runs(cache), *plan.arguments, **plan.constants, **tiling,
        LEAST_TILES=cdiv(hopper.LEAST_KEYS, tiling["BN"]), launch_pdl=True,
    )  # fmt: skip
    return plan.parts, plan.lse


def paged_attention(q: Tensor, cache: Tensor, rows: Rows, mask: Mask, max_keys: int) -> Tensor:
    if _suits_hopper(q, cache, rows, mask):
        parts, lse = _attend_on_hopper(q, cache, rows, mask)
    else:
        parts, lse = attend(q, cache, rows, mask, in_parts=False)
    if lse is None:
        return parts
    count, heads, splits, dim = parts.shape
    out, width = q.new_empty(count, heads * dim), max(16, next_power_of_2(dim))
    warps = 1 if count * heads <= 1024 else 4  # few heads wait on latency, and many on the launch of their programs
    together = max(1, (128 if warps == 1 else 1024) // width)
    _merge[(cdiv(count * heads, together),)](
        parts,
        lse,
        out,
        count * heads,
        DIM=dim,
        SPLITS=splits,
        BH=together,
        BD=width,
        num_warps=warps,
        **pdl_options(q.device),
    )
    return out
