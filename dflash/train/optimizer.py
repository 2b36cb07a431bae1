"""The optimizer: Muon for the GEMMs' weights and Adam for the rest. Matrices of one shape share batched GEMMs."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from dflash.models.linear import Linear

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # Muon's Newton-Schulz coefficients
_ADAM_RMS = 0.2  # Muon's update is scaled to this, so that one learning rate serves both
_BETAS = 0.9, 0.99


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of `[count, rows, columns]` near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-20)
    x = (x.mT if tall else x).to(torch.bfloat16 if x.is_cuda else torch.float32)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon:
    """Keeps all its moments in `state`. Each part of a fused weight, such as Q, K or V, is a matrix of its own."""

    def __init__(self, module: nn.Module, weight_decay: float) -> None:
        self.weight_decay = weight_decay
        linears = [own for own in module.modules() if isinstance(own, Linear) and own.weight.requires_grad]
        matrices = {linear.weight for linear in linears}
        self.others = [own for own in module.parameters() if own.requires_grad and own not in matrices]
        self.groups: dict[str, list[tuple[Tensor, slice]]] = defaultdict(list)
        for linear in linears:
            start = 0
            for rows in linear.parts.values() if linear.parts else [len(linear.weight)]:
                self.groups[f"{rows}x{linear.weight.shape[1]}"].append((linear.weight, slice(start, start + rows)))
                start += rows
        self.state = {name: torch.zeros_like(torch.stack(self._views(name))) for name in self.groups}
        self.state["adam"] = self.others[0].new_zeros(2, sum(own.numel() for own in self.others))

    def _views(self, group: str) -> list[Tensor]:
        return [weight.detach()[rows] for weight, rows in self.groups[group]]

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        """Updates the weights. `number` counts steps from 1."""
        for name, members in self.groups.items():
            gradients = torch.stack([_gradient(weight)[rows] for weight, rows in members])
            momentum = self.state[name].lerp_(gradients, 1 - _MOMENTUM)
            updates = gradients.copy_(orthogonalise(gradients.lerp_(momentum, _MOMENTUM)))
            weights = self._views(name)
            torch._foreach_mul_(weights, 1 - rate * self.weight_decay)
            torch._foreach_add_(weights, updates.unbind(), alpha=-rate * _ADAM_RMS * max(updates.shape[1:]) ** 0.5)

        gradients = torch.cat([_gradient(own).flatten() for own in self.others])
        mean = self.state["adam"][0].lerp_(gradients, 1 - _BETAS[0]) / (1 - _BETAS[0] ** number)
        square = self.state["adam"][1].lerp_(gradients.square(), 1 - _BETAS[1]) / (1 - _BETAS[1] ** number)
        steps = (mean / (square.sqrt() + 1e-10)).split([own.numel() for own in self.others])
        torch._foreach_add_([own.detach().view(-1) for own in self.others], steps, alpha=-rate)


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
