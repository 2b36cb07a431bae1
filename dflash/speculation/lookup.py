"""The lookup proposer: it copies from the request's own text, alone or beside another proposer's drafts."""

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.graft import graft_on_chain, graft_on_tree
from dflash.ops.lookup import look_up
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import Proposal, Proposer, ProposerSpec
from dflash.speculation.shapes import StepShape, most_rows


class LookupProposer:
    """Wraps any proposer. Around the null one, it drafts alone."""

    def __init__(self, inner: Proposer, spec: ProposerSpec, history: TokenHistory) -> None:
        self.inner, self._spec, self.history = inner, spec, history

    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        """Every rank has the whole text, and so makes the same copy."""
        copy = look_up(anchors, batch.slots, self.history, shape.rows)
        if not (self._spec.max_depth or shape.tree):
            return Proposal(Tree.chain(copy.tokens), torch.zeros_like(anchors))
        rows = min(shape.rows, most_rows(self._spec.max_depth, self._spec.max_children if shape.tree else 1))
        own, nonfinite = self.inner.propose(batch.with_rows(rows), anchors, shape._replace(rows=rows))
        if shape.tree:
            return Proposal(Tree(*graft_on_tree(*own.scored(), copy)), nonfinite)
        return Proposal(Tree.chain(graft_on_chain(own.tokens, copy)), nonfinite)

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        self.inner.observe(batch, tokens, features, counts)
