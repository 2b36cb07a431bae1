"""Quantised copies of a drafter and of the target's head."""

import copy
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import nn

from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.mtp import MtpHead
from dflash.models.layers import Attention, FeedForward
from dflash.models.linear import Linear
from dflash.models.quant.linear import QuantLinear
from dflash.models.quant.rounding import round_by_rows
from dflash.models.target import Target
from dflash.ops.quant_weight import Layout, QuantWeight

M = TypeVar("M", bound=Drafter | MtpHead)
CopyOf = Callable[[Linear], Linear]


def fp8_copy(source: Linear) -> QuantLinear:
    """Has one scale for each output, and rounds its inputs to FP8 on every device."""
    with torch.device(source.weight.device):
        weight = QuantWeight(Layout("fp8", source.outputs, source.inputs, fp8_inputs=True))
    round_by_rows(weight, source.weight)
    return QuantLinear(source, weight)


def quantised_drafter(drafter: Drafter, target: Target, copy_of: CopyOf) -> tuple[Drafter, Target]:
    """Returns a drafter whose layers are quantised, and the target with a quantised head for it. All else is shared.

    The GEMMs that make the draft context stay as they are: they are small, and a few channels of the taps are vast.
    """
    linears = _linears_in(drafter.layers.modules())
    linears += [drafter.lm_head] if drafter.lm_head else []
    quantised = _with_copies(drafter, linears, copy_of, kept=drafter.context_projection())
    return quantised, target if drafter.lm_head else _with_quantised_head(target, copy_of)


def quantised_mtp_head(head: MtpHead, target: Target, copy_of: CopyOf, copies_layer: bool) -> tuple[MtpHead, Target]:
    """Does the same for an MTP head. Its experts stay as they are, since a row reads few of them."""
    if copies_layer:
        head = _with_copies(head, _linears_in(head.layers[0].children()), copy_of)
    return head, _with_quantised_head(target, copy_of)


def _linears_in(modules: Iterable[nn.Module]) -> list[Linear]:
    branches = [module for module in modules if isinstance(module, Attention | FeedForward)]
    return [module for branch in branches for module in branch.children() if type(module) is Linear]


def _with_copies(model: M, linears: list[Linear], copy_of: CopyOf, kept: Iterable[object] = ()) -> M:
    shared = model.spec, model.spec.stack, *model.parameters(), *model.buffers(), *kept
    # `deepcopy` takes what its memo holds for an object in place of a copy of it.
    return copy.deepcopy(model, {id(own): own for own in shared} | {id(own): copy_of(own) for own in linears})


def _with_quantised_head(target: Target, copy_of: CopyOf) -> Target:
    if isinstance(target.head, QuantLinear):
        return target
    drafting = copy.copy(target)
    drafting._modules = dict(target._modules) | {"lm_head": copy_of(target.head)}
    vars(drafting).pop("lm_head", None)  # a tied target has None there
    return drafting
