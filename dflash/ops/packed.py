"""Packed copies of float32 weights, whose GEMMs on a CPU are up to three times faster than `F.linear`'s.

A step has few rows, so its GEMMs wait for the weights. Most float32 weights were loaded from a 16-bit checkpoint, and
FBGEMM reads those as float16 and computes in float32. Other weights, and other processors, go to oneDNN.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

Gemm = Callable[[Tensor, Tensor | None], Tensor]  # of the input and the bias

_SMALLEST = 2**16  # elements; below this, the call costs more than it saves
_PART_ROWS = 1024  # are checked at a time


def pack(weights: Iterable[Tensor], spare_bytes: int) -> None:
    """Gives each weight a packed copy, while there is room. The weights must not change afterwards.

    These ops are private to torch. If they are missing or give a wrong result, the plain GEMM stays.
    """
    for weight in weights:
        if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST:
            for packer, size in ((_for_fbgemm, weight.nbytes // 2), (_for_onednn, weight.nbytes)):
                if size <= spare_bytes and (gemm := _tried(packer, weight)):
                    weight.packed = gemm  # type: ignore[attr-defined]
                    spare_bytes -= size
                    break


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or not hasattr(weight, "packed") or not x.dtype == weight.dtype == torch.float32:
        return F.linear(x, weight, bias)
    return weight.packed(x, bias) if x.is_cpu and x.numel() else F.linear(x, weight, bias)


def _tried(packer: Callable[[Tensor], Gemm | None], weight: Tensor) -> Gemm | None:
    with suppress(AttributeError, RuntimeError), torch.no_grad():
        if gemm := packer(weight):
            probe = weight[:2]
            wanted = F.linear(probe, weight)
            if (gemm(probe, None) - wanted).norm() <= 1e-4 * wanted.norm():
                return gemm
    return None


def _for_fbgemm(weight: Tensor) -> Gemm | None:
    """Returns None if float16 would lose more than float32's own rounding of a row's largest value.

    A power of two moves the weights to the top of float16's range, below which bfloat16's small values fit too.
    """
    _, exponent = math.frexp(max(map(abs, map(float, weight.aminmax()))))
    scale = 2.0 ** (15 - exponent)
    for part in weight.split(_PART_ROWS):
        scaled = part * scale
        if not ((scaled - scaled.half()).abs().amax(1) <= 2**-24 * scaled.abs().amax(1)).all():
            return None
    packed, undo = torch.ops.quantized.linear_prepack_fp16(weight * scale, None), torch.tensor(1 / scale)
    product = torch.ops.quantized.linear_dynamic_fp16

    def gemm(x: Tensor, bias: Tensor | None) -> Tensor:
        out = product(x, packed).mul_(undo)
        return out if bias is None else out.add_(bias)

    return gemm


def _for_onednn(weight: Tensor) -> Gemm:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
