"""Adjusts a pair's random weights so that its rows choose experts as evenly as uniform choices would.

Random attention is close to a mean over the context, and far larger than a random embedding, so all rows of a request
reach the routers alike. For the same reason, a drafter's mask rows all draft one token. Only values change here, and
never the work of a step.
"""

import torch
from torch import nn

from dflash.models.layers import Attention
from dflash.models.loading.places import QuantRows, places_in
from dflash.models.quant.rounding import factors_of
from dflash.models.target import Target

_BRANCH_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")
_BRANCH_SCALE = 2**-8  # leaves the residual stream to the embedding, so that a row's token decides its experts
_QUERY_SCALE = 16  # a head then picks a few keys, and other ones at the next position


@torch.no_grad()
def even_out_routing(target: Target, drafter: nn.Module | None) -> None:
    for name, place in places_in(target).items():
        if name.endswith(_BRANCH_OUTPUTS):
            (factors_of(place.weight) if isinstance(place, QuantRows) else place).mul_(_BRANCH_SCALE)
    for module in drafter.modules() if drafter else ():
        if isinstance(module, Attention) and module.q_norm:
            module.q_norm.weight.mul_(_QUERY_SCALE)
