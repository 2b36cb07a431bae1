"""The lookup proposer: it copies from the request's own text, alone or beside another proposer's drafts."""

import math

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.draft_tree import GrownTree
from dflash.ops.graft import graft_on_chain, graft_on_tree
from dflash.ops.lookup import look_up
from dflash.sampling.tree import Tree
from dflash.speculation.proposer import Proposal, Proposer, ProposerSpec
from dflash.speculation.shapes import StepShape, most_rows

_UNSCORED_DRAFT = 0.7  # how often a draft is taken to be right, if its proposer does not say


class LookupProposer:
    """Wraps any proposer. Around the null one, it drafts alone."""

    def __init__(self, inner: Proposer, spec: ProposerSpec, history: TokenHistory) -> None:
        self.inner, self._spec, self.history = inner, spec, history

    def propose(self, batch: ForwardBatch, anchors: Tensor, shape: StepShape) -> Proposal:
        """Every rank has the whole text, and so makes the same copy."""
        copy = look_up(anchors, batch.slots, self.history, shape.rows)
        if not self._spec.max_depth:
            return Proposal(Tree.chain(copy.tokens), torch.zeros_like(anchors))
        rows = min(shape.rows, most_rows(self._spec.max_depth, self._spec.max_children if shape.tree else 1))
        own, nonfinite = self.inner.propose(batch.with_rows(rows), anchors, shape._replace(rows=rows))
        if shape.tree:
            return Proposal(Tree(*graft_on_tree(*_scored(own), copy)), nonfinite)
        return Proposal(Tree.chain(graft_on_chain(own.tokens, copy)), nonfinite)

    def observe(self, batch: ForwardBatch, tokens: Tensor, features: Tensor, counts: Tensor) -> None:
        self.inner.observe(batch, tokens, features, counts)


def _scored(tree: Tree) -> GrownTree:
    """Fills in what a chain, or a tree without scores, leaves out."""
    depths, ancestors = tree.depths, tree.ancestors
    if depths is None or ancestors is None:
        depths = torch.arange(tree.tokens.shape[1], device=tree.tokens.device).expand_as(tree.tokens)
        ancestors = (1 << depths).cumsum(1)
    scores = depths * math.log(_UNSCORED_DRAFT) if tree.scores is None else tree.scores
    return GrownTree(tree.tokens, tree.parents, depths, ancestors, scores)
