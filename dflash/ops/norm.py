"""The residual sum and the RMS norm that follows it."""

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import sum_partials


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dimension, in float32. It scales by `offset + weight`, which half precision would round."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight.float() if offset else weight)


@op
def add_norm(
    partials: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Adds a branch to the residual stream. Returns it normed, in the weight's dtype, and as it is, in float32.

    On the default target, rounding the stream would cause more of the logits' error than all other roundings together.
    """
    branch = sum_partials(partials).float()
    stream = branch if residual is None else residual + branch
    return rms_norm(stream, weight, eps, offset).to(weight.dtype), stream
