"""Skinny GEMMs, which are bound by reading the weights. Larger ones go to cuBLAS, unless the pass must be
batch-invariant: this kernel sums in one order whatever its tiles."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops.kernels import gated_gemm
from dflash.ops.kernels.launch import cdiv, fits_tma, has_gluon, next_power_of_2, pdl_options, pdl_wait, sm_count

SKINNY_ROWS = 64
TILE = 64  # outputs for each program

Scales = tuple[Tensor | None, Tensor | None]  # of FP8 operands: for each row of the input, and of the weight


@triton.jit(do_not_specialize=["rows"])
def _gemm(
    x, weight, bias, x_scales, weight_scales, out, rows,
    N: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr, GATED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program sums `SPAN` inputs for `BN` outputs. The weights are the left operand: that side must be wide."""
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    split = tl.program_id(1)
    m = tl.program_id(2).to(tl.int64) * BM + tl.arange(0, BM)
    k = split * SPAN + tl.arange(0, BK)
    # Lanes past an edge read a valid row again; their sums are not stored.
    w_at = weight + (n % N).to(tl.int64)[:, None] * K + k[None, :]
    x_at = x + tl.minimum(m, rows - 1)[None, :] * K + k[:, None]
    acc = tl.zeros((BN, BM), tl.float32)
    up = tl.zeros((BN, BM), tl.float32)
    pdl_wait(PDL)
    for done in range(0, SPAN, BK):
        if SPAN % BK == 0:
            xs = tl.load(x_at + done)
            acc = tl.dot(tl.load(w_at + done), xs, acc)
            if GATED:
                up = tl.dot(tl.load(w_at + N * K + done), xs, up)
        else:
            inside = k + done < K
            xs = tl.load(x_at + done, inside[:, None], other=0.0)
            acc = tl.dot(tl.load(w_at + done, inside[None, :], other=0.0), xs, acc)
            if GATED:
                up = tl.dot(tl.load(w_at + N * K + done, inside[None, :], other=0.0), xs, up)
    if x_scales is not None:
        row_scales = tl.load(x_scales + m, m < rows, other=0.0)[None, :]
        acc *= tl.load(weight_scales + n, n < N, other=0.0)[:, None] * row_scales
        if GATED:
            up *= tl.load(weight_scales + N + n, n < N, other=0.0)[:, None] * row_scales
    if bias is not None:
        acc += tl.load(bias + n, n < tl.where(split == 0, N, 0), other=0.0).to(tl.float32)[:, None]
        if GATED:
            up += tl.load(bias + N + n, n < N, other=0.0).to(tl.float32)[:, None]
    if GATED:
        acc = acc * tl.sigmoid(acc) * up
    tl.store(out + (split * rows + m[None, :]) * N + n[:, None], acc, (m[None, :] < rows) & (n[:, None] < N))


@triton.jit
def _gate(both, out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + row * 2 * N + n, n < N, other=0.0).to(tl.float32)
    up = tl.load(both + row * 2 * N + N + n, n < N, other=0.0).to(tl.float32)
    tl.store(out + row * N + n, gate * tl.sigmoid(gate) * up, n < N)


def _uses_own_gemm(x: Tensor, weight: Tensor, batch_invariant: bool) -> bool:
    return (0 < len(x) <= SKINNY_ROWS or batch_invariant) and x.dtype == weight.dtype != torch.float32


def split_k_factor(weight: Tensor) -> int:
    """Returns the split-K factor that fills the GPU. Like the sums' bits, it follows the weight's shape alone."""
    outputs, inputs = weight.shape
    splits = 1
    while splits < 8 and cdiv(outputs, TILE) * splits < sm_count(weight.device) and inputs % (splits * 256) == 0:
        splits *= 2
    return splits


def _tiles(rows: int, span: int, gated: bool, item_bytes: int) -> dict[str, int]:
    shallow = 128 // item_bytes
    deep = span % (2 * shallow) == 0 and not gated and rows <= 64
    stages = 3 if deep and rows > 32 else 4  # two programs must fit an SM's shared memory
    return {
        "BM": min(max(16, next_power_of_2(rows)), 128),
        "BN": TILE,
        "BK": 2 * shallow if deep else shallow,
        "num_stages": stages,
    }


def launch_gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gated: bool = False, scales: Scales = (None, None)
) -> Tensor:
    """Fills and returns `out` `[splits, rows, outputs]`."""
    splits, rows, outputs = out.shape
    span = x.shape[1] // splits
    tiles = _tiles(rows, span, gated, x.element_size())
    _gemm[cdiv(outputs, tiles["BN"]), splits, cdiv(rows, tiles["BM"])](
        x.contiguous(), weight, bias, *scales, out, rows,
        N=outputs, K=x.shape[1], SPAN=span, GATED=gated, **tiles, **pdl_options(x.device),
    )  # fmt: skip
    return out


def _on_hopper(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, batch_invariant: bool) -> Tensor | None:
    """Returns the result of Hopper's own kernel, if that takes these operands."""
    if not (has_gluon(x.device) and fits_tma(x, weight)):
        return None

    from dflash.ops.kernels.hopper import linear as hopper

    splits = split_k_factor(weight) if batch_invariant and not gated else 0
    tiling = hopper.tiling_for(len(x), weight, gated, fixed_splits=splits)
    return tiling and hopper.gemm(x, weight, bias, gated, tiling, x.dtype)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    if (partials := _on_hopper(x, weight, bias, False, batch_invariant)) is not None:
        return partials
    if not _uses_own_gemm(x, weight, batch_invariant):
        return F.linear(x, weight, bias)[None]
    return launch_gemm(x, weight, bias, x.new_empty(split_k_factor(weight), len(x), len(weight), dtype=torch.float32))


def gated_project(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    width = len(weight) // 2
    if (gated := _on_hopper(x, weight, bias, True, batch_invariant)) is not None:
        return gated[0]
    if _uses_own_gemm(x, weight, batch_invariant):
        return launch_gemm(x, weight, bias, x.new_empty(1, len(x), width), gated=True)[0]
    if bias is None and gated_gemm.pays(x, weight):
        return gated_gemm.gated_gemm(x, weight)
    return gate(F.linear(x, weight, bias))


def gate(both: Tensor) -> Tensor:
    rows, width = len(both), both.shape[1] // 2
    out = both.new_empty(rows, width)
    _gate[rows, cdiv(width, 2048)](both, out, N=width, BLOCK=2048, **pdl_options(both.device))
    return out


def logits(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    if _uses_own_gemm(x, weight, batch_invariant):
        return launch_gemm(x, weight, None, x.new_empty(1, len(x), len(weight), dtype=torch.float32))[0]
    if x.is_cuda and x.dtype == weight.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x, weight).float()
