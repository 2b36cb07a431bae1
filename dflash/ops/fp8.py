"""GEMMs on FP8 weights and activations (W8A8), with one scale for each row of either.

Each op quantises its activations first, and otherwise keeps the contract of its namesake in `ops/linear.py`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.sample import sample

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-30  # a row of zeros must not divide by zero


class Fp8Rows(NamedTuple):
    values: Tensor  # [rows, width], in FP8
    scales: Tensor  # [rows], in float32: a row stands for its values times this


@op
def quantize_rows(x: Tensor) -> Fp8Rows:
    """Scales each row to the range of FP8. A row that is not finite makes NaN of all that it is multiplied with."""
    scales = (x.abs().amax(1).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return Fp8Rows((x / scales[:, None]).to(FP8), scales)


def _gemm(x: Tensor, weight: Fp8Rows, bias: Tensor | None) -> Tensor:
    values, scales = quantize_rows(x)
    out = F.linear(values.float(), weight.values.float()) * scales[:, None] * weight.scales
    return out if bias is None else out + bias


@op
def fp8_project(x: Tensor, weight: Fp8Rows, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    return _gemm(x, weight, bias)[None]


@op
def fp8_gated_project(x: Tensor, weight: Fp8Rows, bias: Tensor | None, batch_invariant: bool = False) -> Tensor:
    gate, up = _gemm(x, weight, bias).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


@op
def fp8_logits(x: Tensor, weight: Fp8Rows, batch_invariant: bool = False) -> Tensor:
    return _gemm(x, weight, None)


@op
def fp8_head_argmax(x: Tensor, weight: Fp8Rows, batch_invariant: bool = False) -> Tensor:
    return sample(_gemm(x, weight, None), None)
