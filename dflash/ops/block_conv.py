"""DFlash 2's causal convolution along a block, in which each row has coefficients of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import sum_partials


@op
def block_conv(partials: Tensor, base: Tensor, terms: Tensor, block_size: int) -> Tensor:
    """Maps split-K partials to `[rows, width]`, with zeros before each block.

    The coefficient for the row `j` back is `base[j]` plus a term for each group of channels. `terms` holds those as
    split-K partials too: `[splits, rows, size, groups]`.
    """
    x, size = sum_partials(partials), len(base)
    coefficients = (sum_partials(terms)[..., None] + base.unflatten(1, (terms.shape[3], -1))).flatten(2)
    padded = F.pad(x.unflatten(0, (-1, block_size)), (0, 0, size - 1, 0))
    earlier = torch.stack([padded[:, size - 1 - back :][:, :block_size] for back in range(size)], dim=2).flatten(0, 1)
    return (earlier * coefficients).sum(1).to(x.dtype)
