"""GEMMs on int4 weights with a group of one tile, for so many rows that the tensor cores set the pace.

Each half of a tile is decoded while the half before it is multiplied. TMA brings the activations, so no thread spends
time on them, and under PDL the first weights are on their way before the kernel ahead has ended.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dflash.ops.kernels.hopper import thread_barrier
from dflash.ops.kernels.launch import cdiv, pdl_wait
from dflash.ops.kernels.quant_tile import (
    TILE,
    gate_tile,
    int4_factors,
    int4_points,
    kept_in_pairs,
    store_tile,
    tile_rows,
    unpack_codes,
    unpack_halves,
)
from dflash.ops.kernels.quant_tuning import Tiles
from dflash.ops.quant_weight import QuantWeight

_DEPTH = gl.constexpr(TILE // 2)  # A stage holds so many inputs of the activations, and a whole tile of the weights.


@gluon.constexpr_function
def _words_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    """A thread has four words of each row that it has in a left operand."""
    bases = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    later = 3 + warps.bit_length()
    registers, lanes = [[0, 1], [0, 2], bases[3], *bases[later:]], [[0, 4], [0, 8], *bases[:3]]
    return gl.DistributedLinearLayout(registers, lanes, bases[4:later], [], [rows, 16])


@gluon.jit
def _load_weights(values, scales, codes, entries, stage, first, pred):
    async_copy.async_copy_global_to_shared(codes.index(stage), values + first * 16, pred)
    async_copy.async_copy_global_to_shared(entries.index(stage), scales + first, pred)
    async_copy.commit_group()


@gluon.jit
def _load_inputs(x, inputs, loaded, stage, row, k, pred):
    mbarrier.expect(loaded.index(stage), x.block_type.nbytes, pred)
    tma.async_copy_global_to_shared(x, [row, k], loaded.index(stage), inputs.index(stage), pred)


@gluon.jit(do_not_specialize=["rows", "span"])
def _gemm(
    x, values, scales, bias, out, rows, span,
    L: gl.constexpr, GATED: gl.constexpr, BN: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One program sums `span` inputs for `BN` rows of the weight. A load of `x` past an edge gives zeros."""
    gl.static_assert(STAGES > 1, "a stage is filled again only while the next one is multiplied")
    BM: gl.constexpr = x.block_type.shape[0]
    WIDTH: gl.constexpr = L.outputs // 2 if GATED else L.outputs
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BM, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    WORDS: gl.constexpr = _words_layout(BN, gl.num_warps())
    COPIED: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0])
    row, tile, begin = gl.program_id(0) * BM, gl.program_id(1), gl.program_id(2) * span // TILE
    steps = gl.minimum(span // TILE, gl.cdiv(L.inputs, TILE) - begin)
    codes = gl.allocate_shared_memory(gl.int32, [STAGES, BN, 16], gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))
    entries = gl.allocate_shared_memory(gl.int32, [STAGES, BN], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, BM, _DEPTH], x.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
    fence_async_shared()
    read = tile_rows(tile, gl.arange(0, BN, gl.SliceLayout(1, COPIED)), WIDTH, GATED)
    values += read[:, None] * 16 + gl.arange(0, 16, gl.SliceLayout(0, COPIED))[None, :]
    scales = scales.to(gl.pointer_type(gl.int32)) + read
    for stage in gl.static_range(STAGES):
        _load_weights(values, scales, codes, entries, stage, (begin + stage) * L.outputs, stage < steps)
    pdl_wait(True)
    for stage in gl.static_range(STAGES):
        _load_inputs(x, inputs, loaded, stage, row, begin * TILE + stage * _DEPTH, stage < 2 * steps)

    summing = warpgroup_mma_init(gl.zeros([BN, BM], gl.float32, SUMS))
    for step in range(steps):
        async_copy.wait_group(STAGES - 1)
        thread_barrier()
        halves = codes.index(step % STAGES).load(WORDS).reshape(BN, 4, 2, 2).permute(0, 1, 3, 2).split()
        factors, points = unpack_halves(entries.index(step % STAGES).load(gl.SliceLayout(1, WORDS)), x.dtype).split()
        factors = int4_factors(gl.convert_layout(factors, gl.SliceLayout(1, LEFT), assert_trivial=True))
        points = int4_points(gl.convert_layout(points, gl.SliceLayout(1, LEFT), assert_trivial=True))
        for half in gl.static_range(2):
            own = 2 * step + half
            unpacked = unpack_codes(halves[half].reshape(BN, 8), False, x.dtype)
            unpacked = gl.convert_layout(unpacked, LEFT, assert_trivial=True)
            left = kept_in_pairs(unpacked - points[:, None]) * factors[:, None]
            mbarrier.wait(loaded.index(own % STAGES), own // STAGES & 1)
            summing = warpgroup_mma(left, inputs.index(own % STAGES).permute([1, 0]), summing, is_async=True)
            summing = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[summing]))
            thread_barrier()
            due = own - 1 + STAGES  # into the stage that the half before has left
            more = (own > 0) & (due < 2 * steps)
            _load_inputs(x, inputs, loaded, due % STAGES, row, begin * TILE + due * _DEPTH, more)
        first = (begin + step + STAGES) * L.outputs
        _load_weights(values, scales, codes, entries, step % STAGES, first, step + STAGES < steps)
    acc = warpgroup_mma_wait(0, deps=[summing])
    async_copy.wait_group(0)

    if GATED:
        if bias is not None:
            n = tile_rows(tile, gl.arange(0, BN, gl.SliceLayout(1, SUMS)), WIDTH, GATED)
            acc += gl.load(bias + n).to(gl.float32)[:, None]
        acc = gate_tile(acc)
    m = row + gl.arange(0, BM, gl.SliceLayout(0, acc.type.layout))
    column = tile * acc.shape[0] + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    store_tile(out, acc, None if GATED else bias, m, rows, column, WIDTH, WIDTH)


def gemm(
    x: Tensor, weight: QuantWeight, bias: Tensor | None, out: Tensor, span: int, gated: bool, tiles: Tiles
) -> None:
    """Fills `out`, which is `[splits, rows, outputs]`."""
    is_small = tiles.m <= 128 and tiles.n == 16 * tiles.warps  # then several programs can share an SM's registers
    _gemm[cdiv(len(x), tiles.m), cdiv(weight.layout.outputs, tiles.n), len(out)](
        TensorDescriptor.from_tensor(x, [tiles.m, _DEPTH.value], gl.NVMMASharedLayout(128, 16, rank=2)),
        weight.values, weight.scales, bias, out, len(x), span,
        L=weight.layout, GATED=gated, BN=tiles.n, STAGES=tiles.stages,
        num_warps=tiles.warps, maxnreg=128 if is_small else None, launch_pdl=True,
    )  # fmt: skip
