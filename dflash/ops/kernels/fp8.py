"""The GEMM kernels take FP8 operands with their scales, so this module only quantises rows and chooses among them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import fp8
from dflash.ops.fp8 import FP8, Fp8Rows
from dflash.ops.kernels.head import fused_argmax, fuses
from dflash.ops.kernels.launch import next_power_of_2, pdl_options, pdl_wait
from dflash.ops.kernels.linear import SKINNY_ROWS, gate, launch_gemm, split_k_factor
from dflash.ops.kernels.sample import sample

FP8_MAX, SMALLEST_SCALE = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.SMALLEST_SCALE)


@triton.jit
def _quantize(x, values, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = tl.load(x + row * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(own)) / FP8_MAX, SMALLEST_SCALE)
    tl.store(scales + row, scale + 0 * tl.sum(own))  # NaN or infinity in the row makes its scale NaN
    tl.store(values + row * WIDTH + column, (own / scale).to(values.dtype.element_ty), column < WIDTH)


def quantize_rows(x: Tensor) -> Fp8Rows:
    rows, width = x.shape
    out, block = (
        Fp8Rows(x.new_empty(rows, width, dtype=FP8), x.new_empty(rows, dtype=torch.float32)),
        next_power_of_2(width),
    )
    _quantize[(rows,)](
        x.contiguous(), *out, WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 512)), **pdl_options(x.device)
    )
    return out


def _own_gemm(x: Tensor, weight: Fp8Rows, bias: Tensor | None, out: Tensor, gated: bool = False) -> Tensor:
    values, scales = quantize_rows(x)
    return launch_gemm(values, weight.values, bias, out, gated, (scales, weight.scales))


def _uses_vendor_gemm(x: Tensor, weight: Fp8Rows, batch_invariant: bool) -> bool:
    aligned = all(size % 16 == 0 for size in weight.values.shape)
    return x.is_cuda and x.dtype == torch.bfloat16 and aligned and len(x) > 2 * SKINNY_ROWS and not batch_invariant


def _vendor_gemm(x: Tensor, weight: Fp8Rows, bias: Tensor | None) -> Tensor:
    values, scales = quantize_rows(x)
    return torch._scaled_mm(
        values, weight.values.T, scales[:, None], weight.scales[None], bias, out_dtype=x.dtype, use_fast_accum=True
    )


def fp8_project(x: Tensor, weight: Fp8Rows, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    if _uses_vendor_gemm(x, weight, batch_invariant):
        return _vendor_gemm(x, weight, bias)[None]
    out = x.new_empty(split_k_factor(weight.values), len(x), len(weight.values), dtype=torch.float32)
    return _own_gemm(x, weight, bias, out)


def fp8_gated_project(x: Tensor, weight: Fp8Rows, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    if _uses_vendor_gemm(x, weight, batch_invariant):
        return gate(_vendor_gemm(x, weight, bias))
    return _own_gemm(x, weight, bias, x.new_empty(1, len(x), len(weight.values) // 2), gated=True)[0]


def fp8_logits(x: Tensor, weight: Fp8Rows, batch_invariant: bool = False) -> Tensor:
    return _own_gemm(x, weight, None, x.new_empty(1, len(x), len(weight.values), dtype=torch.float32))[0]


def fp8_head_argmax(x: Tensor, weight: Fp8Rows, batch_invariant: bool = False) -> Tensor:
    if batch_invariant or not fuses(weight.values):
        return sample(fp8_logits(x, weight), None)
    values, scales = quantize_rows(x)
    return fused_argmax(values, weight.values, (scales, weight.scales))
