"""K/V in FP8. Such a cache is a tensor of bytes, each an E4M3 value with no scale, so any card can hold and move it."""

import torch
from torch import Tensor

from dflash.ops.fp8 import FP8, FP8_MAX


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def to_fp8(values: Tensor) -> Tensor:
    """A large value saturates, and one that is not finite becomes NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).where(values.isfinite(), torch.nan).to(FP8).view(torch.uint8)


def to_cache(values: Tensor, cache: Tensor) -> Tensor:
    """Rounds K or V to the cache's type."""
    return to_fp8(values) if is_fp8(cache) else values.to(cache.dtype)


def from_cache(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return (stored.view(FP8) if is_fp8(stored) else stored).to(dtype)
