"""From a drafter's hidden states to its loss and its drafts, for each kind of output that a drafter can have.

A draft counts only if those before it were accepted. So wherever it depends on the draft before, it is given the text's
own token.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.dflash2 import Selector
from dflash.models.target import Target
from dflash.ops.linear import sum_partials
from dflash.train.batches import TrainBatch
from dflash.train.loss import NO_LABEL, BlockLoss, Fit, RowErrors


class Objective:
    """Freezes all that it gives no gradient to: an own embedding and head, and two of DSpark's three additions."""

    def __init__(self, drafter: Drafter, target: Target, gamma: float | None, errors: RowErrors) -> None:
        self._drafter, markov = drafter, drafter.markov_head
        for module in (drafter.embed_tokens, drafter.lm_head, drafter.confidence_head, markov and markov.markov_w2):
            if module:
                module.requires_grad_(False)
        head = drafter.lm_head.weight.to(target.dtype) if drafter.lm_head else target.head_weight
        self._rows = None  # of each token in the head
        if drafter.d2t is not None:
            rows = torch.arange(len(head), device=head.device)
            self._rows = rows.new_full((target.spec.vocab_size,), NO_LABEL).index_put_((drafter.token_ids(rows),), rows)
        if markov:  # its term is the product of a few more inputs with as many more columns of the head
            head = torch.cat((head, markov.markov_w2.weight.to(head.dtype)), dim=1)
        self._loss = BlockLoss(head, drafter.spec, gamma, errors)

    def loss(self, hidden: Tensor, batch: TrainBatch) -> Tensor:
        """`hidden` is `[blocks, drafts, width]`. A block ends before its first token that the head lacks."""
        inputs, fit = self._inputs(hidden, batch)
        labels = batch.labels
        if self._rows is not None:
            rows = self._rows[labels]
            labels = rows.where(((labels == NO_LABEL) | (rows == NO_LABEL)).cumsum(1) == 0, NO_LABEL)
        return self._loss(inputs, labels, fit)

    @torch.no_grad()
    def drafts(self, hidden: Tensor, batch: TrainBatch) -> Tensor:
        """Returns the tokens `[blocks, drafts]`."""
        return self._drafter.token_ids(self._loss.best(*self._inputs(hidden, batch)))

    def _inputs(self, hidden: Tensor, batch: TrainBatch) -> tuple[Tensor, Fit | None]:
        markov, selector = self._drafter.markov_head, self._drafter.candidate_selector
        if not (markov or selector):
            return hidden, None
        before = torch.cat((batch.tokens[batch.anchors, None], batch.labels[:, :-1].clamp(min=0)), dim=1)
        inputs = torch.cat((hidden, markov.markov_w1(before)), dim=-1) if markov else hidden
        return inputs, partial(self._fit, selector, hidden, before) if selector else None

    def _fit(self, selector: Selector, hidden: Tensor, before: Tensor, candidates: Tensor) -> Tensor:
        projected = sum_partials(selector.hidden_projection(hidden.flatten(0, 1))).unflatten(0, before.shape)
        query = F.embedding(before, selector.predecessor_codebook) * projected
        successors = F.embedding(self._drafter.token_ids(candidates), selector.successor_codebook)
        return (successors @ query[..., None])[..., 0]
