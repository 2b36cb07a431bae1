"""The small sums with which drafters score their candidates.

On a GPU, torch's GEMMs and reductions choose their order by the whole tensor's shape. These are batch-invariant.
"""

from torch import Tensor

from dflash.ops.dispatch import op


@op
def batched_gemm(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies `[batch, rows, inner]` by `[batch, inner, columns]`, in float32."""
    return left.float() @ right.float()


def log_sum_exp(x: Tensor) -> Tensor:
    """Reduces the last dimension to size 1. Torch's softmax sums a short row in one warp, whatever the other rows."""
    return x.amax(-1, keepdim=True) - x.log_softmax(-1).amax(-1, keepdim=True)
