"""The residual sum and the RMS norm that follows it."""

import torch
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import total


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Over the last dimension, in float32. It scales by `offset + weight`, which half precision would round."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight.float() if offset else weight)


@op
def add_norm(
    partials: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Adds a branch to the residual stream. Returns the normed stream and the stream, in the weight's dtype."""
    stream = (total(partials) if residual is None else residual + total(partials)).to(weight.dtype)
    return rms_norm(stream, weight, eps, offset).to(weight.dtype), stream
