"""The FP8 weight format, and copies of a drafter and of the target's head in it."""

import copy

from torch import Tensor, nn

from dflash.models.drafters.dflash import Drafter
from dflash.models.layers import Attention, FeedForward
from dflash.models.linear import Linear
from dflash.models.target import Target
from dflash.ops.fp8 import Fp8Rows, fp8_gated_project, fp8_head_argmax, fp8_logits, fp8_project, quantize_rows

_PART_ROWS = 8192  # are quantised at a time, which bounds the torch form's float32 copy


class Fp8Linear(Linear):
    """Holds a matrix in FP8, with a scale for each output. It cannot serve as an embedding table."""

    values: Tensor
    scales: Tensor

    def __init__(self, source: Linear) -> None:
        nn.Module.__init__(self)
        self.parts, self.inputs, self.outputs, self.bias = source.parts, source.inputs, source.outputs, source.bias
        empty = quantize_rows(source.weight[:1])
        self.register_buffer("values", empty.values.new_empty(source.outputs, source.inputs))
        self.register_buffer("scales", empty.scales.new_empty(source.outputs))
        for start in range(0, source.outputs, _PART_ROWS):
            part = slice(start, start + _PART_ROWS)
            self.values[part], self.scales[part] = quantize_rows(source.weight[part])

    @property
    def _rows(self) -> Fp8Rows:
        return Fp8Rows(self.values, self.scales)

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return fp8_project(x, self._rows, self.bias, batch_invariant)

    def gated(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return fp8_gated_project(x, self._rows, self.bias, batch_invariant)

    def logits(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return fp8_logits(x, self._rows, batch_invariant)

    def argmax(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return fp8_head_argmax(x, self._rows, batch_invariant)


def fp8_drafter(drafter: Drafter, target: Target) -> tuple[Drafter, Target]:
    """Returns a drafter whose layers are FP8, and the target with an FP8 head for it. All else is shared.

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
    memo = {id(kept): kept for kept in shared} | {id(linear): Fp8Linear(linear) for linear in linears}
    quantised = copy.deepcopy(drafter, memo)
    if drafter.lm_head:
        return quantised, target
    drafting = copy.copy(target)
    drafting._modules = dict(target._modules) | {"lm_head": Fp8Linear(target.head)}
    vars(drafting).pop("lm_head", None)  # a tied target has None there
    return quantised, drafting
