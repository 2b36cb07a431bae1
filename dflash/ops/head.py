"""An output head whose logits are never stored."""

from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import logits
from dflash.ops.sample import sample


@op
def head_argmax(x: Tensor, weight: Tensor) -> Tensor:
    """`[rows, hidden]` to the token that `sample` takes greedily from each row's logits."""
    return sample(logits(x, weight), None)
