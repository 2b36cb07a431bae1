"""The weighted cross-entropy of blocks under the frozen output head.

With the head frozen, a row's gradient is `(softmax - onehot) @ head` times the row's weight. So one pass over the
logits, a chunk at a time, gives the loss and the gradient; no logit is kept or computed twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash.models.drafters.spec import DraftSpec

NO_LABEL = -1
_CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**23}


def row_errors(raw_logits: Tensor, labels: Tensor, spec: DraftSpec) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy and its gradient, from the head's raw logits `[rows, vocabulary]`."""
    logits = _logits(raw_logits, spec)
    lse = logits.logsumexp(-1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    errors = ((logits - lse).exp() - is_label.float()) * spec.output_multiplier
    if spec.softcap is not None:
        errors = errors * (1 - (logits / spec.softcap).square())
    return (lse - _logits(raw_logits.gather(1, labels[:, None]), spec))[:, 0], errors.to(raw_logits.dtype)


def _logits(raw_logits: Tensor, spec: DraftSpec) -> Tensor:
    logits = raw_logits.float() * spec.output_multiplier
    return logits if spec.softcap is None else (logits / spec.softcap).tanh() * spec.softcap


def chunks(rows: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    """Splits rows so that their logits are of bounded size. The count is a power of two, for equal shapes."""
    needed = len(rows) * len(head) / _CHUNK_LOGITS.get(head.device.type, 2**28)
    return rows.chunk(2 ** max(0, math.ceil(math.log2(needed))))


@dataclass(frozen=True)
class BlockLoss:
    head: Tensor
    spec: DraftSpec
    gamma: float | None  # of the position decay; None is D-PACE
    errors: Callable[[Tensor, Tensor, DraftSpec], tuple[Tensor, Tensor]] = row_errors

    def __call__(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Returns the weighted mean loss of `hidden` `[blocks, drafts, width]`.

        In a block, no label follows a `NO_LABEL`.
        """
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            rows, wanted = hidden.to(self.head.dtype).flatten(0, 1), labels.clamp(min=0).flatten()
            losses, gradient = [], torch.empty_like(rows)
            for part, own, out in zip(*(chunks(x, self.head) for x in (rows, wanted, gradient)), strict=True):
                loss, errors = self.errors(part @ self.head.T, own, self.spec)
                torch.mm(errors, self.head, out=out)
                losses.append(loss)
            entropy = torch.cat(losses).view_as(labels)
            weights = self.weights(entropy, labels != NO_LABEL)
            weights = weights / weights.sum()
            value = (weights * entropy).sum()
        return _PrecomputedGradient.apply(hidden, value, gradient.view_as(hidden), weights[:, :, None])

    def weights(self, entropy: Tensor, labelled: Tensor) -> Tensor:
        if self.gamma is not None:
            return (-torch.arange(entropy.shape[1], device=entropy.device) / self.gamma).exp() * labelled
        # D-PACE: a row weighs the accepted tokens that depend on it, each hit's chance smoothed to at least a half.
        reach = (((-entropy).exp() + 1) / 2 * labelled).cumprod(1)
        return reach.flip(1).cumsum(1).flip(1)


class _PrecomputedGradient(torch.autograd.Function):
    """Gives autograd a value whose gradient by `hidden` is already known: `gradient * weights`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, value: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gradient, weights)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor | None, ...]:
        gradient, weights = ctx.saved_tensors
        return gradient * (weights * d_value), None, None, None
