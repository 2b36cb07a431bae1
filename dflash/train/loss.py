"""The weighted cross-entropy of blocks under the frozen output head.

With the head frozen, a row's gradient is `(softmax - onehot) @ head` times the row's weight. So one pass over the
logits, a chunk at a time, gives the loss and the gradient; no logit is kept or computed twice.

A DFlash 2 adds its selector's cross-entropy among each row's best tokens, with the same weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash.models.drafters.spec import DraftSpec
from dflash.ops.topk import largest

RowErrors = Callable[[Tensor, Tensor, DraftSpec], tuple[Tensor, Tensor]]
Fit = Callable[[Tensor], Tensor]  # what a selector adds to the logits of rows `[blocks, drafts, k]` of the head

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
    errors: RowErrors = row_errors

    def __call__(self, hidden: Tensor, labels: Tensor, fit: Fit | None = None) -> Tensor:
        """Returns the weighted mean loss of `hidden` `[blocks, drafts, width]`.

        In a block, no label follows a `NO_LABEL`.
        """
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            rows, wanted = hidden.to(self.head.dtype).flatten(0, 1), labels.clamp(min=0).flatten()
            losses, tops, gradient = [], [], torch.empty_like(rows)
            for part, own, out in zip(*(chunks(x, self.head) for x in (rows, wanted, gradient)), strict=True):
                raw_logits = part @ self.head.T
                loss, errors = self.errors(raw_logits, own, self.spec)
                if fit:
                    tops.append(self._top(raw_logits))
                del raw_logits
                torch.mm(errors, self.head, out=out)
                losses.append(loss)
            entropy = torch.cat(losses).view_as(labels)
            weights = self.weights(entropy, labels != NO_LABEL)
            weights = weights / weights.sum().clamp(min=1e-9)  # a small head may lack all of a batch's labels
            value = (weights * entropy).sum()
        loss = _PrecomputedGradient.apply(hidden, value, gradient.view_as(hidden), weights[:, :, None])
        if fit is None:
            return loss
        scores, candidates = self._selected(tops, fit, len(hidden))
        is_label = candidates == labels[..., None]  # a row whose label is no candidate teaches the selector nothing
        return loss - (scores.log_softmax(-1) * is_label * weights[..., None]).sum()

    def best(self, hidden: Tensor, fit: Fit | None = None) -> Tensor:
        """Returns the rows of the head that are drafted, `[blocks, drafts]`."""
        parts = (part @ self.head.T for part in chunks(hidden.to(self.head.dtype).flatten(0, 1), self.head))
        if fit is None:
            return torch.cat([raw_logits.argmax(-1) for raw_logits in parts]).view(len(hidden), -1)
        scores, candidates = self._selected([self._top(raw_logits) for raw_logits in parts], fit, len(hidden))
        return candidates.gather(2, scores.argmax(-1, keepdim=True))[..., 0]

    def _top(self, raw_logits: Tensor) -> tuple[Tensor, Tensor]:
        return largest(raw_logits, self.spec.branches, by_tiles=True)

    def _selected(self, tops: list[tuple[Tensor, Tensor]], fit: Fit, blocks: int) -> tuple[Tensor, Tensor]:
        """Joins the chunks' candidates, and returns their scores with them. Only the fit has a gradient."""
        raw_logits, candidates = (torch.cat(column).unflatten(0, (blocks, -1)) for column in zip(*tops, strict=True))
        return _logits(raw_logits, self.spec) + fit(candidates), candidates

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
