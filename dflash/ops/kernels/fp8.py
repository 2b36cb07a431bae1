import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.ops import fp8
from dflash.ops.fp8 import FP8, Fp8Rows
from dflash.ops.kernels.launch import cdiv, next_power_of_2, pdl_options, pdl_wait

PER_FP8_MAX, SMALLEST_SCALE = tl.constexpr(1 / fp8.FP8_MAX), tl.constexpr(fp8.SMALLEST_SCALE)


@triton.jit
def quantize_groups(x):
    """Returns each row of `x` in FP8, and its scale. NaN or infinity in a row becomes NaN, which the GEMM spreads."""
    x = x.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(x), 1) * PER_FP8_MAX, SMALLEST_SCALE)
    return (x * tl.div_rn(1.0, scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["scale_stride"])
def _quantize(
    x, values, scales, scale_stride,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, BG: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * BG + tl.arange(0, BG)
    column = group[:, None] * GROUP + tl.arange(0, BLOCK)[None, :]
    pdl_wait(PDL)
    own = tl.load(x + row * WIDTH + column, column < WIDTH, other=0.0)
    rounded, scale = quantize_groups(own)
    tl.store(values + row * WIDTH + column, rounded, column < WIDTH)
    tl.store(scales + group * scale_stride + row, scale, group * GROUP < WIDTH)


def quantize_padded(x: Tensor, group: int) -> Fp8Rows:
    """Lays the result out as cuBLAS needs it: with spare rows up to a multiple of 4, and the scales group by group."""
    (rows, width), padded = x.shape, cdiv(len(x), 4) * 4
    groups, block = cdiv(width, group or width), group or next_power_of_2(width)
    out = Fp8Rows(x.new_empty(padded, width, dtype=FP8), x.new_empty(groups, padded, dtype=torch.float32).T)
    together = min(next_power_of_2(groups), max(1, (1024 if rows <= 64 else 2048) // block))
    _quantize[rows, cdiv(groups, together)](
        x.contiguous(), *out, padded, WIDTH=width, GROUP=group or width, BG=together, BLOCK=block,
        num_warps=min(16, max(1, together * block // 512)), **pdl_options(x.device),
    )  # fmt: skip
    return out


def quantize_rows(x: Tensor, group: int = 0) -> Fp8Rows:
    values, scales = quantize_padded(x, group)
    return Fp8Rows(values[: len(x)], scales[: len(x)])
