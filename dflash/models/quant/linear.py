"""The kinds of `Linear` that hold quantised weights. Neither can serve as an embedding table."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.models.linear import Linear
from dflash.ops.quant import dequantize, quant_gated_project, quant_head_argmax, quant_logits, quant_project
from dflash.ops.quant_weight import QuantWeight


class _StandIn(Linear):
    """Has the sizes and the bias of the `Linear` that it replaces."""

    def __init__(self, like: Linear) -> None:
        nn.Module.__init__(self)
        self.parts, self.inputs, self.outputs, self.bias = like.parts, like.inputs, like.outputs, like.bias


class QuantLinear(_StandIn):
    """Holds one quantised matrix. Any rows after it are in the model's dtype, and go through the same launch."""

    weight: QuantWeight  # type: ignore[assignment]

    def __init__(self, like: Linear, weight: QuantWeight) -> None:
        super().__init__(like)
        self.weight = weight
        more = self.outputs - weight.layout.outputs
        self.rest = nn.Parameter(torch.empty(more, self.inputs)) if more else None

    def matrices(self) -> list[Tensor | QuantWeight]:
        return [self.weight] if self.rest is None else [self.weight, self.rest]

    def dense(self, dtype: torch.dtype) -> Tensor:
        rows = dequantize(self.weight.values.new_empty(self.weight.shape, dtype=dtype), self.weight)
        return rows if self.rest is None else torch.cat((rows, self.rest))

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return quant_project(x, self.weight, self.bias, batch_invariant, self.rest)

    def gated(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        if self.rest is not None:
            return _gate(self(x, batch_invariant), x.dtype)
        return quant_gated_project(x, self.weight, self.bias, batch_invariant)

    def logits(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return quant_logits(x, self.weight, batch_invariant)

    def argmax(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return quant_head_argmax(x, self.weight, batch_invariant)


class MixedLinear(_StandIn):
    """A fused GEMM whose parts have different formats. It runs them one after another."""

    def __init__(self, like: Linear, pieces: list[Linear]) -> None:
        super().__init__(like)
        self.pieces = nn.ModuleList(pieces)

    def matrices(self) -> list[Tensor | QuantWeight]:
        return [matrix for piece in self.pieces if isinstance(piece, Linear) for matrix in piece.matrices()]

    def dense(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([piece.dense(dtype) for piece in self.pieces if isinstance(piece, Linear)])

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        out = torch.cat([_in_order(piece(x, batch_invariant)) for piece in self.pieces], dim=1)
        return (out if self.bias is None else out + self.bias)[None]

    def gated(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        return _gate(self(x, batch_invariant), x.dtype)


def _in_order(partials: Tensor) -> Tensor:
    """Adds up split-K partials one by one. `Tensor.sum` chooses its order by the shape."""
    return sum(partials[1:], partials[0])


def _gate(partials: Tensor, dtype: torch.dtype) -> Tensor:
    gate, up = _in_order(partials).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(dtype)
