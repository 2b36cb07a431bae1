"""The head's GEMM fused with its argmax: it keeps only each tile's best logit and its token. It loads with TMA,
without which a GEMM of many rows is slower than cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dflash.ops.kernels.launch import cdiv, has_large_tiles, next_power_of_2, pdl_options, pdl_wait, sm_count
from dflash.ops.kernels.linear import Scales, logits
from dflash.ops.kernels.sample import sample


@triton.jit(do_not_specialize=["rows"])
def _tile_bests(
    x, weight, x_scales, weight_scales, maxima, ids, rows,
    N: tl.constexpr, K: tl.constexpr, TILES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PERSISTENT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """NaN counts as +inf. Neighbouring programs share their weights, which are therefore read once."""
    row_tiles = tl.cdiv(rows, BM)
    pdl_wait(PDL)
    for number in tl.range(tl.program_id(0), row_tiles * TILES, tl.num_programs(0), flatten=PERSISTENT):
        first, tile = number % row_tiles * BM, number // row_tiles
        acc = tl.zeros((BM, BN), tl.float32)
        for done in range(0, K, BK):  # a load past an edge gives zeros
            acc = tl.dot(x.load([first, done]), weight.load([tile * BN, done]).T, acc)
        m, n = first + tl.arange(0, BM), tile * BN + tl.arange(0, BN)[None, :]
        if x_scales is not None:
            acc = (
                acc * tl.load(weight_scales + n, n < N, other=0.0) * tl.load(x_scales + m, m < rows, other=0.0)[:, None]
            )
        acc = tl.where(n < N, tl.where(acc != acc, float("inf"), acc), float("-inf"))
        top = tl.max(acc, 1)
        tl.store(maxima + m * TILES + tile, top, m < rows)
        tl.store(ids + m * TILES + tile, tl.min(tl.where(acc == top[:, None], n, N), 1), m < rows)


@triton.jit
def _row_best(maxima, ids, tokens, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row, tile = tl.program_id(0), tl.arange(0, BLOCK)
    tile_max = tl.load(maxima + row * TILES + tile, tile < TILES, other=float("-inf"))
    top = tl.max(tile_max)
    token = tl.load(ids + row * TILES + tl.min(tl.where(tile_max == top, tile, TILES - 1)))
    tl.store(tokens + row, tl.where(tl.abs(top) < float("inf"), token, -1))


def fuses(operand: Tensor) -> bool:
    aligned = operand.shape[1] * operand.element_size() % 16 == 0 and operand.data_ptr() % 16 == 0
    return operand.dtype != torch.float32 and aligned and has_large_tiles(operand.device)


def _tiling(rows: int, item_bytes: int) -> dict[str, int]:
    """Few rows are bound by reading the weights, and many by arithmetic."""
    if rows <= 16:
        return {"BM": 16, "BN": 128, "BK": 128, "num_stages": 4}
    if rows <= 64:
        return {"BM": 64, "BN": 128, "BK": 64, "num_stages": 4}
    if rows <= 128 or item_bytes == 1:
        return {"BM": 128, "BN": 128, "BK": 64, "num_stages": 3}
    return {"BM": 128, "BN": 256, "BK": 64, "num_stages": 4, "num_warps": 8}


def head_argmax(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    x = x.contiguous()
    # To be batch-invariant, a greedy row must sum as it would beside a sampled one.
    if batch_invariant or not (x.dtype == weight.dtype and fuses(x) and fuses(weight)):
        return sample(logits(x, weight, batch_invariant), None)
    return fused_argmax(x, weight)


def fused_argmax(x: Tensor, weight: Tensor, scales: Scales = (None, None)) -> Tensor:
    rows, (vocabulary, width), launch = len(x), weight.shape, pdl_options(x.device)
    tiling = _tiling(rows, x.element_size())
    persistent = tiling["BN"] == 256
    tiling["BK"] = tiling["BK"] * 2 // x.element_size()
    tiles = cdiv(vocabulary, tiling["BN"])
    maxima, ids = (x.new_empty(rows, tiles, dtype=dtype) for dtype in (torch.float32, torch.int32))
    programs = tiles * cdiv(rows, tiling["BM"])
    _tile_bests[(min(programs, sm_count(x.device)) if persistent else programs,)](
        TensorDescriptor.from_tensor(x, [tiling["BM"], tiling["BK"]]),
        TensorDescriptor.from_tensor(weight, [tiling["BN"], tiling["BK"]]),
        *scales, maxima, ids, rows, N=vocabulary, K=width, TILES=tiles, PERSISTENT=persistent, **tiling, **launch,
    )  # fmt: skip
    tokens = x.new_empty(rows, dtype=torch.int64)
    _row_best[(rows,)](maxima, ids, tokens, TILES=tiles, BLOCK=max(2, next_power_of_2(tiles)), **launch)
    return tokens
