"""A CPU's int8 GEMM, by FBGEMM. It rounds weights and inputs with a scale for each row, so it only drafts."""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_WEIGHT_STEPS = 127
_INPUT_STEPS = 63  # seven bits, because AVX2 adds each two products in 16 bits, which eight would overflow
_TINY = 1e-30  # the scale of a row of zeros


class Int8Gemm:
    """Multiplies `[rows, inputs]` by a packed copy of `weight`, and returns float32. No row depends on another."""

    def __init__(self, weight: Tensor) -> None:
        scales = _largest(weight.float()) / _WEIGHT_STEPS
        values = (weight / scales).round_().to(torch.int8)
        # A weight that is not finite has no integer. This keeps its outputs NaN, which the proposer reports.
        self._broken = None if scales.isfinite().all() else scales[:, 0] * 0
        scales, zeros = scales[:, 0].nan_to_num(1, 1).double(), torch.zeros(len(weight), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch deprecates quantised tensors
            rounded = torch._make_per_channel_quantized_tensor(values, scales, zeros, 0)
            self._packed = torch.ops.quantized.linear_prepack(rounded, None)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float()
        largest, product = _largest(x), torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        out = product(x / largest, 1 / _INPUT_STEPS, _INPUT_STEPS + 1, self._packed).mul_(largest)
        return out if self._broken is None else out + self._broken


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp(min=_TINY)


@cache
def has_int8(device: torch.device) -> bool:
    """Tells whether a trial GEMM comes out right on a device. The ops are private to torch, and need an x86 CPU."""
    if device.type != "cpu":
        return False
    weight = torch.arange(32 * 64, dtype=torch.float32, device=device).view(32, 64).sin()
    wanted = F.linear(weight, weight)
    try:
        return bool((Int8Gemm(weight)(weight) - wanted).norm() <= 0.02 * wanted.norm())
    except (AttributeError, RuntimeError):
        return False
