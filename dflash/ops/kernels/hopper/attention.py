"""Paged attention with warp specialisation, after FlashAttention 3.

One warp copies K and V into a ring of buffers by TMA, a run of 16 tokens at a time. One or two warpgroups of 64 queries
each use them, and launch a tile's scores together with the values of the tile before.

An FP8 cache is copied into a ring of its own, from which one more warpgroup fills the first with float16.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dflash.ops.kernels.attention_tile import locate_queries
from dflash.ops.kernels.hopper import thread_barrier
from dflash.ops.kernels.launch import pdl_wait

LEAST_KEYS = 128  # for each split


@gluon.jit
def _copy_tiles(cache, values_from, pages, tiles, ring, early, PAGE: gl.constexpr):
    """Copy number `2 * step` is a tile's keys, and the next its values. Keys below `early` need not wait under PDL.

    Storage past `end` may hold NaN. So a run that ends early is copied from a negative row, which TMA fills with zeros:
    its tokens then stand at the run's bottom.
    """
    kv_head, split, splits, steps, end = tiles
    buffers, full, empty = ring
    RING: gl.constexpr = buffers.shape[0]
    BN: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    SIZE: gl.constexpr = buffers.dtype.primitive_bitwidth // 8
    BOX: gl.constexpr = 128 // SIZE  # the width of one copy
    boxes = buffers._reinterpret(buffers.dtype, [RING * (DIM // BOX) * (BN // 16), 1, 16, BOX], cache.layout)
    for step in range(steps):
        base, runs = (split + step * splits) * BN, ()
        for run in gl.static_range(BN // 16):
            key = base + run * 16
            number = gl.load(pages + key // PAGE, key < end, other=0) * (PAGE // 16) + key % PAGE // 16
            runs = runs + (number,)  # type: ignore[assignment]  # noqa: RUF005 (Triton cannot unpack)
        if base + BN > early:
            pdl_wait(True)
        for is_value in gl.static_range(2):
            copy = 2 * step + is_value
            place = copy % RING
            mbarrier.wait(empty.index(place), (copy // RING & 1) ^ 1)
            mbarrier.expect(full.index(place), BN * DIM * SIZE)
            for run in gl.static_range(BN // 16):
                row = gl.maximum(gl.minimum(end - base - run * 16 - 16, 0), -16)
                for part in gl.static_range(DIM // BOX):
                    source = [runs[run] + is_value * values_from, row, kv_head * DIM + part * BOX]
                    box = boxes.index((place * (DIM // BOX) + part) * (BN // 16) + run)
                    tma.async_copy_global_to_shared(cache, source, full.index(place), box)


@gluon.jit
def _wait_for(ring, copy):
    buffers, full, _ = ring
    mbarrier.wait(full.index(copy % buffers.shape[0]), copy // buffers.shape[0] & 1)
    return buffers.index(copy % buffers.shape[0])


@gluon.jit
def _release(ring, copy):
    buffers, _, empty = ring
    thread_barrier()
    mbarrier.arrive(empty.index(copy % buffers.shape[0]))


@gluon.jit
def _widen_tiles(stored, ring, copies):
    """Turns the FP8 tiles of the ring `stored` into the float16 tiles of `ring`."""
    buffers, full, empty = ring
    RING: gl.constexpr = buffers.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    for copy in range(copies):
        values = _wait_for(stored, copy).load(LAYOUT).to(gl.float8e4nv, bitcast=True)
        mbarrier.wait(empty.index(copy % RING), (copy // RING & 1) ^ 1)
        buffers.index(copy % RING).store(values.to(gl.float16))
        fence_async_shared()
        _release(stored, copy)
        mbarrier.arrive(full.index(copy % RING))


@gluon.jit
def _new_ring(DTYPE: gl.constexpr, RING: gl.constexpr, BN: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr):
    """Returns the buffers, and for each a barrier that tells when it is full and one that tells when it is empty."""
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth, rank=2)
    buffers = gl.allocate_shared_memory(DTYPE, [RING, BN, DIM], SWIZZLED)
    full = gl.allocate_shared_memory(gl.int64, [RING, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [RING, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(RING):
        mbarrier.init(full.index(place), 1)
        mbarrier.init(empty.index(place), READERS)
    fence_async_shared()
    return buffers, full, empty


@gluon.jit
def _mask(scores, base, end, cached, row, bits, CAUSAL: gl.constexpr):
    key = base + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    last_run, lifted = end // 16 * 16, key - (16 - end % 16)
    key = gl.where(key < last_run, key, gl.where(lifted >= last_run, lifted, end))
    column = (key - cached)[None, :]
    if bits is not None:
        seen = (key < end)[None, :] & ((column < 0) | ((bits[:, None] >> (column & 63).to(gl.int64)) & 1 != 0))
    elif CAUSAL:
        seen = column <= gl.minimum(row, end - cached - 1)[:, None]
    else:
        seen = (key < end)[None, :]
    return gl.where(seen, scores, float("-inf"))


@gluon.jit
def _online_softmax(scores, scale, top, mass):
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_top[:, None]), gl.exp2(top - new_top)
    return weights, new_top, mass * decay + gl.sum(weights, 1), decay


@gluon.jit
def _scale_rows(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _heads(first, request, kv_head, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, LAYOUT: gl.constexpr):
    """Returns for 64 lanes their row, their head counted over all rows, and whether they exist."""
    start, count, _ = request
    lane = first + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    row = lane // GROUP
    return row, (start + row) * (KV_HEADS * GROUP) + kv_head * GROUP + lane % GROUP, row < count


@gluon.jit
def _use_tiles(
    own, first, shared, ancestors, lse,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, CAUSAL: gl.constexpr, SPLITS: gl.constexpr,
):  # fmt: skip
    """`own` is this warpgroup's shared memory, for its queries and at last for its result."""
    q, out, request, tiles, ring, unmasked_steps, scale = shared
    start, _, cached = request
    kv_head, split, splits, steps, end = tiles
    BN: gl.constexpr = ring[0].shape[1]
    DIM: gl.constexpr = own.shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    COALESCED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    d = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
    _, wide_head, wide_real = _heads(first, request, kv_head, KV_HEADS, GROUP, COALESCED)
    row, head, real = _heads(first, request, kv_head, KV_HEADS, GROUP, SCORES)
    pdl_wait(True)
    own.store(gl.load(q + wide_head[:, None] * DIM + d, wide_real[:, None], other=0.0).to(own.dtype))
    fence_async_shared()
    thread_barrier()
    bits = None if ancestors is None else gl.load(ancestors + start + row, real, other=0)

    top = gl.full([64], -1e30, gl.float32, gl.SliceLayout(1, SCORES))  # finite, in case a tile has no key to see
    acc, unused = gl.zeros([64, DIM], gl.float32, SUMS), gl.zeros([64, BN], gl.float32, SCORES)
    scores = warpgroup_mma(own, _wait_for(ring, 0).permute([1, 0]), unused, use_acc=False)
    _release(ring, 0)
    scores = _mask(scores, split * BN, end, cached, row, bits, CAUSAL)
    weights, top, mass, decay = _online_softmax(scores, scale, top, gl.zeros_like(top))
    for masked in gl.static_range(2):
        for step in range(unmasked_steps if masked else 1, steps if masked else unmasked_steps):
            rounded = gl.convert_layout(weights.to(own.dtype), WEIGHTS)
            keys = _wait_for(ring, 2 * step).permute([1, 0])
            scoring = warpgroup_mma(own, keys, unused, use_acc=False, is_async=True)
            acc = _scale_rows(acc, decay)
            summing = warpgroup_mma(rounded, _wait_for(ring, 2 * step - 1), acc, is_async=True)
            next_scores = warpgroup_mma_wait(1, deps=[scoring])
            _release(ring, 2 * step)
            if masked:
                next_scores = _mask(next_scores, (split + step * splits) * BN, end, cached, row, bits, CAUSAL)
            weights, top, mass, decay = _online_softmax(next_scores, scale, top, mass)
            acc, rounded = warpgroup_mma_wait(0, deps=[summing, rounded])
            _release(ring, 2 * step - 1)
    values = _wait_for(ring, 2 * steps - 1)
    acc = warpgroup_mma(gl.convert_layout(weights.to(own.dtype), WEIGHTS), values, _scale_rows(acc, decay))

    saw_nothing = mass == 0
    mass = gl.where(saw_nothing, 1.0, mass)
    if lse is not None:
        gl.store(lse + head * SPLITS + split, gl.where(saw_nothing, float("-inf"), top + gl.log2(mass)), real)
    own.store(_scale_rows(acc, 1 / mass).to(own.dtype))
    gl.store(out + (wide_head * SPLITS + split)[:, None] * DIM + d, own.load(COALESCED), wide_real[:, None])


@gluon.jit(do_not_specialize=["values_from", "requests", "tiles_each", "table_stride"])
def _attend(
    q, cache, values_from, out, lse, slots, starts, lengths, table, ancestors,
    requests, tiles_each, table_stride, scale,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, CAUSAL: gl.constexpr,
    SPLITS: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, RING: gl.constexpr, FP8_RING: gl.constexpr,
    LEAST_TILES: gl.constexpr,
):  # fmt: skip
    """The kernel before this one writes the queries and the new rows' K/V. A step reads all else without waiting."""
    if tiles_each == 0:
        pdl_wait(True)
    kv_head, split = gl.program_id(0) % KV_HEADS, gl.program_id(1)
    slot, first, start, count = locate_queries(slots, starts, requests, tiles_each, KV_HEADS, GROUP, BM)
    cached = gl.load(lengths + slot).to(gl.int32)
    end = cached + count
    if CAUSAL:
        end = gl.minimum(end, cached + (first + BM - 1) // GROUP + 1)
    splits = gl.minimum(gl.cdiv(end, LEAST_TILES * BN), SPLITS)  # a short context leaves SMs to the next kernel
    if split >= splits:
        pdl_wait(True)
        if lse is not None:
            LANES: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1])
            for half in gl.static_range(BM // 64):
                _, head, real = _heads(first + half * 64, (start, count, cached), kv_head, KV_HEADS, GROUP, LANES)
                gl.store(lse + head * SPLITS + split, float("-inf"), real)
    elif first < count * GROUP:
        seen_by_all = cached + (first // GROUP if CAUSAL and ancestors is None else 0)
        steps = gl.cdiv(gl.cdiv(end, BN) - split, splits)
        unmasked_steps = gl.maximum(gl.cdiv(seen_by_all // BN - split, splits), 1)

        DTYPE: gl.constexpr = gl.float16 if FP8_RING else q.dtype.element_ty
        queries = gl.allocate_shared_memory(DTYPE, [BM // 64, 64, DIM], gl.NVMMASharedLayout(128, 16, rank=2))
        tiles, ring = (kv_head, split, splits, steps, end), _new_ring(DTYPE, RING, BN, DIM, BM // 64)
        shared = q, out, (start, count, cached), tiles, ring, unmasked_steps, scale
        pages = table + slot * table_stride
        if FP8_RING and BM == 128:
            stored = _new_ring(gl.uint8, FP8_RING, BN, DIM, 1)
            gl.warp_specialize([
                (_use_tiles, (queries.index(0), first, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_use_tiles, (queries.index(1), first + 64, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_widen_tiles, (stored, ring, 2 * steps)),
                (_copy_tiles, (cache, values_from, pages, tiles, stored, cached, PAGE)),
            ], [4, 4, 1], [208, 56, 40])  # fmt: skip
        elif FP8_RING:
            stored = _new_ring(gl.uint8, FP8_RING, BN, DIM, 1)
            gl.warp_specialize([
                (_use_tiles, (queries.index(0), first, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_widen_tiles, (stored, ring, 2 * steps)),
                (_copy_tiles, (cache, values_from, pages, tiles, stored, cached, PAGE)),
            ], [4, 1], [216, 40])  # fmt: skip
        elif BM == 128:
            gl.warp_specialize([
                (_use_tiles, (queries.index(0), first, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_use_tiles, (queries.index(1), first + 64, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_copy_tiles, (cache, values_from, pages, tiles, ring, cached, PAGE)),
            ], [4, 1], [232, 40])  # fmt: skip
        else:
            gl.warp_specialize([
                (_use_tiles, (queries.index(0), first, shared, ancestors, lse, KV_HEADS, GROUP, CAUSAL, SPLITS)),
                (_copy_tiles, (cache, values_from, pages, tiles, ring, cached, PAGE)),
            ], [1], [40])  # fmt: skip


def tiling(dim: int, large: bool, fp8: bool) -> dict[str, int]:
    """Returns the launch options for large or small tiles of queries. Two small programs share an SM, if they can."""
    wide = dim == 256
    if fp8 and large and not wide:  # beside the converter, two warpgroups have too few registers for wide heads
        return {"BM": 128, "BN": 64, "RING": 6, "FP8_RING": 6, "maxnreg": 128}
    if fp8:
        return {"BM": 64, "BN": 64 if wide else 128, "RING": 4, "FP8_RING": 4, "maxnreg": 168}
    if large:
        return {"BM": 128, "BN": 64 if wide else 128, "RING": 4, "FP8_RING": 0, "maxnreg": 168}
    return {"BM": 64, "BN": 64, "RING": 4 if wide else 6, "FP8_RING": 0, "maxnreg": 248 if wide else 128}


def in_runs(cache: Tensor) -> tuple[TensorDescriptor, int]:
    """Describes a layer's K/V to TMA as runs of 16 tokens. Also returns the number of the first run of values."""
    runs = cache.view(-1, 16, cache.shape[2] * cache.shape[3])
    box, layout = [1, 16, 128 // cache.element_size()], gl.NVMMASharedLayout(128, 8 * cache.element_size(), rank=3)
    return TensorDescriptor.from_tensor(runs, box, layout), len(runs) // 2
