"""An output head whose logits are never stored."""

from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import logits
from dflash.ops.sample import sample


@op
def head_argmax(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    """Returns the token that `sample` takes greedily from the logits of each row of `[rows, hidden]`."""
    return sample(logits(x, weight, batch_invariant), None)
