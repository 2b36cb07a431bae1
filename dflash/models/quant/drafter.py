"""Quantised copies of a drafter and of the target's head."""

import copy
from collections.abc import Callable

import torch

from dflash.models.drafters.dflash import Drafter
from dflash.models.layers import Attention, FeedForward
from dflash.models.linear import Linear
from dflash.models.quant.linear import QuantLinear
from dflash.models.quant.rounding import round_into
from dflash.models.target import Target
from dflash.ops.quant_weight import Layout, QuantWeight


def fp8_copy(source: Linear) -> QuantLinear:
    """Has one scale for each output, and rounds its inputs to FP8 on every device."""
    with torch.device(source.weight.device):
        weight = QuantWeight(Layout("fp8", source.outputs, source.inputs, fp8_inputs=True))
    round_into(weight, 0, source.weight)
    return QuantLinear(source, weight)


def quantised_drafter(drafter: Drafter, target: Target, copy_of: Callable[[Linear], Linear]) -> tuple[Drafter, Target]:
    """Returns a drafter whose layers are quantised, and the target with a quantised head for it. All else is shared.

    The GEMMs that make the draft context stay as they are: they are small, and a few channels of the taps are vast.
    """
    branches = [module for module in drafter.layers.modules() if isinstance(module, Attention | FeedForward)]
    linears = [module for branch in branches for module in branch.children() if isinstance(module, Linear)]
    linears += [drafter.lm_head] if drafter.lm_head else []
    shared = (
        drafter.spec,
        drafter.spec.stack,
        *drafter.parameters(),
        *drafter.buffers(),
        *drafter.context_projection(),
    )
    # `deepcopy` takes what its memo holds for an object in place of a copy of it.
    memo = {id(kept): kept for kept in shared} | {id(linear): copy_of(linear) for linear in linears}
    quantised = copy.deepcopy(drafter, memo)
    if drafter.lm_head or isinstance(target.head, QuantLinear):
        return quantised, target
    drafting = copy.copy(target)
    drafting._modules = dict(target._modules) | {"lm_head": copy_of(target.head)}
    vars(drafting).pop("lm_head", None)  # a tied target has None there
    return quantised, drafting
