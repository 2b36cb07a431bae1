"""A mixture of experts: each row's choice of experts, and their grouped GEMMs.

A shared expert, which every row takes, is one more choice. Its number follows those of the routed experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.ops.dispatch import op
from dflash.ops.linear import sum_partials


class Routing(NamedTuple):
    experts: Tensor  # [choices, rows], int32; a row's are all different, even if it is not finite
    shares: Tensor  # [choices, rows], float32


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # [experts, 2 * width, hidden]
    down: Tensor  # [experts, hidden, width]
    shared_gate_up: Tensor | None = None  # [2 * shared width, hidden]
    shared_down: Tensor | None = None  # [hidden, shared width]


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


@op
def run_experts(x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    """Maps `[rows, hidden]` to partials whose sum is each row's experts, weighted by their shares."""

    def expert(number: int, rows: Tensor) -> Tensor:
        if weights.shared_gate_up is not None and weights.shared_down is not None and number == len(weights.down):
            gate_up, down = weights.shared_gate_up, weights.shared_down
        else:
            gate_up, down = weights.gate_up[number], weights.down[number]
        gate, up = F.linear(rows, gate_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, down)

    out = torch.zeros_like(x, dtype=torch.float32)
    if x.is_cpu:
        for number in routing.experts.unique().tolist():
            choices, rows = (routing.experts == number).nonzero(as_tuple=True)
            out.index_add_(0, rows, expert(number, x[rows]) * routing.shares[choices, rows, None])
    else:  # a graph cannot ask which experts were chosen, so without the kernel every row takes them all
        for number in range(len(weights.down) + (weights.shared_down is not None)):
            out = out + expert(number, x) * routing.shares.where(routing.experts == number, 0).sum(0)[:, None]
    return out[None]
