"""Writes and reads the bytes of an FP8 KV cache. Only reading uses an FP8 instruction, and only where there is one."""

import triton
import triton.language as tl

from dflash.ops import fp8
from dflash.ops.kernels.quant_tile import from_e4m3

FP8_MAX, NAN = tl.constexpr(fp8.FP8_MAX), tl.constexpr(0x7F)


@triton.jit
def to_cache(x, cache):
    """Rounds float32 to the nearest, ties to even, as the torch form does."""
    if cache.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)  # the exponents' biases are 127 and 7
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # float32 has steps of 2**-9 there
        code = tl.where(size < 2.0**-6, subnormal, normal) | x.to(tl.int32, bitcast=True) >> 24 & 0x80
        return tl.where(tl.abs(x) < float("inf"), code, NAN).to(tl.uint8)
    else:
        return x.to(cache.dtype.element_ty)


@triton.jit
def from_cache(stored, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    if stored.dtype != tl.uint8:
        return stored
    elif HAS_FP8:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    else:
        return tl.where(stored & NAN == NAN, float("nan"), from_e4m3(stored, tl.float16)).to(DTYPE)
