"""A weight matrix, with every GEMM that reads it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.ops.head import head_argmax
from dflash.ops.linear import gated_project, logits, project
from dflash.ops.quant_weight import QuantWeight


class Linear(nn.Module):
    """Holds a matrix in the model's dtype. Another weight format is a subclass with its own tensors and GEMMs.

    `parts` names the sibling tensors of a checkpoint that are stacked in this weight, with their rows.
    """

    def __init__(self, inputs: int, outputs: int | dict[str, int], bias: bool = False) -> None:
        super().__init__()
        self.parts = outputs if isinstance(outputs, dict) else None
        self.inputs = inputs
        self.outputs = sum(outputs.values()) if isinstance(outputs, dict) else outputs
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs))
        self.bias = nn.Parameter(torch.empty(self.outputs)) if bias else None

    def matrices(self) -> list[Tensor | QuantWeight]:
        """Lists what holds the weight's rows, in their order."""
        return [self.weight]

    def dense(self, dtype: torch.dtype) -> Tensor:
        """Returns the weight as one tensor. A quantised one is dequantised to `dtype`, anew at each call."""
        return self.weight

    def forward(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        """Returns split-K partials `[splits, rows, outputs]`."""
        return project(x, self.weight, self.bias, batch_invariant)

    def gated(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        """Returns `silu(gate) * up`, where the first half of the outputs is the gate."""
        return gated_project(x, self.weight, self.bias, batch_invariant)

    def logits(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        """Runs as an output head, and returns `[rows, outputs]` in float32."""
        return logits(x, self.weight, batch_invariant)

    def argmax(self, x: Tensor, batch_invariant: bool = False) -> Tensor:
        """Runs as an output head, and returns only each row's best output."""
        return head_argmax(x, self.weight, batch_invariant)

    def look_up(self, ids: Tensor) -> Tensor:
        """Runs as an embedding table."""
        return F.embedding(ids, self.weight)
