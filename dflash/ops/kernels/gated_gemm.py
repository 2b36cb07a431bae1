"""The feed-forward's first GEMM for many rows, with SwiGLU in its epilogue. That saves writing and reading the gate."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dflash.ops.kernels.launch import cdiv, fits_tma, has_large_tiles, pdl_options, pdl_wait, sm_count

TILE, DEPTH = tl.constexpr(128), tl.constexpr(64)
BAND = tl.constexpr(16)  # the tiles of rows that are swept together, and therefore stay in L2
_LEAST_USE = 0.8  # of the SMs' time. Below it, their idling costs more than the fusion gains.


@triton.jit
def _run_tile(x, weight, out, rows, number, offset, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr):
    """Fills one of `out`'s blocks, from column `offset` of tile `number`. A load past an edge gives zeros."""
    BN: tl.constexpr = out.block_shape[1]
    in_band = BAND * tl.cdiv(N, TILE)
    top = number // in_band * BAND
    height = tl.minimum(tl.cdiv(rows, TILE) - top, BAND)
    m, n = (top + number % in_band % height) * TILE, number % in_band // height * TILE + offset
    acc = tl.zeros((TILE, 2 * BN), tl.float32)
    for done in tl.range(0, K, DEPTH, num_stages=STAGES):
        acc = tl.dot(x.load([m, done]), weight.load([0, n, done]).reshape(2 * BN, DEPTH).T, acc)
    gate, up = tl.split(acc.reshape(TILE, 2, BN).permute(0, 2, 1))
    out.store([m, n], (gate * tl.sigmoid(gate) * up).to(out.dtype))


@triton.jit(do_not_specialize=["rows", "whole", "tiles"])
def _gated_gemm(
    x, weight, out, narrow_weight, narrow_out, rows, whole, tiles, N: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr
):
    """The programs are persistent. The tiles from `whole` on would leave most SMs idle, so each is cut in two."""
    pdl_wait(PDL)
    for number in tl.range(tl.program_id(0), whole, tl.num_programs(0), flatten=True):
        _run_tile(x, weight, out, rows, number, 0, N, K, None)
    last = whole + tl.program_id(0) // 2
    if last < tiles:
        _run_tile(x, narrow_weight, narrow_out, rows, last, tl.program_id(0) % 2 * (TILE // 2), N, K, 6)


def count_tiles(x: Tensor, weight: Tensor) -> tuple[int, int]:
    """Returns the tiles that stay whole, and all tiles."""
    tiles, sms = cdiv(len(x), TILE.value) * cdiv(len(weight) // 2, TILE.value), sm_count(x.device)
    return (tiles - tiles % sms if tiles % sms <= sms // 2 else tiles), tiles


def pays(x: Tensor, weight: Tensor) -> bool:
    if not (has_large_tiles(x.device) and fits_tma(x, weight) and len(weight) % 16 == 0):
        return False
    (whole, tiles), sms = count_tiles(x, weight), sm_count(x.device)
    waves = cdiv(whole, sms) + (0.6 if whole < tiles else 0)
    return tiles >= _LEAST_USE * waves * sms > 0


def gated_gemm(x: Tensor, weight: Tensor) -> Tensor:
    (rows, inputs), width, describe = x.shape, len(weight) // 2, TensorDescriptor.from_tensor
    out, halves, tile, depth = x.new_empty(rows, width), weight.view(2, width, inputs), TILE.value, DEPTH.value
    _gated_gemm[(sm_count(x.device),)](
        describe(x, [tile, depth]), describe(halves, [2, tile, depth]), describe(out, [tile, tile]),
        describe(halves, [2, tile // 2, depth]), describe(out, [tile, tile // 2]), rows, *count_tiles(x, weight),
        N=width, K=inputs, num_warps=8, num_stages=4, **pdl_options(x.device),
    )  # fmt: skip
    return out
