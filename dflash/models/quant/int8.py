"""The int8 format, in which a CPU drafts."""

import torch.nn.functional as F
from torch import Tensor, nn

from dflash.models.linear import Linear
from dflash.ops.int8 import Int8Gemm
from dflash.ops.sample import sample


class Int8Linear(Linear):
    """Holds a rounded copy of a `Linear`'s matrix. It cannot serve as an embedding table."""

    def __init__(self, source: Linear) -> None:
        nn.Module.__init__(self)
        self.inputs, self.outputs, self.bias = source.inputs, source.outputs, source.bias
        self._gemm = Int8Gemm(source.weight)

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        out = self._gemm(x)
        return (out if self.bias is None else out + self.bias).to(x.dtype)[None]

    def gated(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        gate, up = self(x)[0].chunk(2, dim=-1)
        return F.silu(gate) * up

    def logits(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return self._gemm(x)

    def argmax(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return sample(self.logits(x), None)
