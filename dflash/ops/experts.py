"""A mixture of experts: each row's choice of experts, and their grouped GEMMs.

A shared expert, which every row takes, is one more choice. Its number follows those of the routed experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import sum_partials
from dflash.ops.quant import quant_linear
from dflash.ops.quant_weight import QuantWeight

Matrix = Tensor | QuantWeight


class Routing(NamedTuple):
    experts: Tensor  # [choices, rows], int32; a row's are all different, even if it is not finite
    shares: Tensor  # [choices, rows], float32


class ExpertWeights(NamedTuple):
    """Each of the four may have a format of its own."""

    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    shared_gate_up: Matrix | None = None  # [2 * shared width, hidden]
    shared_down: Matrix | None = None  # [hidden, shared width]


@op
def route(scores: Tensor, experts: int, top: int, normalise: bool) -> Routing:
    """Chooses each row's experts from the router's split-K partials.

    A column after the `experts` gates the shared expert. Ties go to the lowest id.
    """
    scores = sum_partials(scores).float()
    chances = scores[:, :experts].softmax(-1)
    chosen = chances.nan_to_num(0).argsort(dim=-1, descending=True, stable=True)[:, :top]
    shares = chances.gather(1, chosen)
    if normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    if scores.shape[1] > experts:
        chosen, shares = F.pad(chosen, (0, 1), value=experts), torch.cat((shares, scores[:, experts:].sigmoid()), dim=1)
    return Routing(chosen.T.int().contiguous(), shares.T.contiguous())


def _multiply(x: Tensor, matrix: Matrix, expert: int) -> Tensor:
    """`expert` matters only if the matrix is a stack."""
    is_stack, outputs = len(matrix.shape) == 3, matrix.shape[-2]
    if isinstance(matrix, QuantWeight):
        return quant_linear(x, matrix, slice(expert * outputs, (expert + 1) * outputs) if is_stack else None)
    return F.linear(x, matrix[expert] if is_stack else matrix)


@op
def run_experts(x: Tensor, routing: Routing, weights: ExpertWeights, batch_invariant: bool = False) -> Tensor:
    """Maps `[rows, hidden]` to partials whose sum is each row's experts, weighted by their shares.

    With `batch_invariant`, the kernels' result for a row depends on no other row, and not on how many there are.
    """
    routed = weights.down.shape[0]

    def expert(number: int, rows: Tensor) -> Tensor:
        gate_up, down = weights[2:] if number == routed else weights[:2]
        assert gate_up is not None and down is not None  # noqa: PT018
        gate, up = _multiply(rows, gate_up, number).chunk(2, dim=-1)
        return _multiply((F.silu(gate) * up).to(x.dtype), down, number)

    out = torch.zeros_like(x, dtype=torch.float32)
    if x.is_cpu:
        for number in routing.experts.unique().tolist():
            choices, rows = (routing.experts == number).nonzero(as_tuple=True)
            out.index_add_(0, rows, expert(number, x[rows]) * routing.shares[choices, rows, None])
    else:  # a graph cannot ask which experts were chosen, so without the kernel every row takes them all
        for number in range(routed + (weights.shared_down is not None)):
            out = out + expert(number, x) * routing.shares.where(routing.experts == number, 0).sum(0)[:, None]
    return out[None]
