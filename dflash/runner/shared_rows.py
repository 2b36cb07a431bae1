"""Shares a step's rows among its requests, by how likely their drafts are.

Each request drafts a tree of the same size, best row first. The target runs only the best rows of the whole batch, laid
end to end, so a request keeps the first rows of its tree. The commit still works on the whole trees.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dflash.cache.paged import PagedView
from dflash.ops.attention import Mask
from dflash.ops.delta import DeltaWeights
from dflash.ops.rope import HeadSpec
from dflash.sampling.tree import Tree

_NO_TOKEN = -2  # the sampler never gives it, not even for logits that are not finite


class SharedRows(NamedTuple):
    sources: Tensor  # [verified rows]: each one's place among the drafted rows, flattened
    places: Tensor  # [requests, drafted rows]: each one's place among the verified rows, or its request's last
    needs: Tensor  # [requests, drafted rows]: a step verifies the row if it has more rows than this for each request
    is_verified: Tensor  # [requests, drafted rows]
    starts: Tensor  # [requests + 1], among the verified rows

    @classmethod
    def of(cls, scores: Tensor, is_live: Tensor, rows_each: int) -> "SharedRows":
        """Takes every anchor and the best drafts by `scores`, `rows_each` rows for each request on average.

        Padding and finished requests are not live, and get only the rows that no other request can use.
        """
        requests = len(scores)
        scores = scores.where(is_live[:, None] & ~scores.isnan(), -torch.inf).cummin(1).values
        scores[:, 0] = torch.inf
        # Row by row, so that a tie leaves a parent before its children, and is shared out evenly.
        order = scores.T.flatten().argsort(descending=True, stable=True)
        needs = (order.argsort() // requests).view(-1, requests).T.contiguous()
        is_verified = needs < rows_each
        ends = is_verified.flatten().cumsum(0)
        sources = torch.searchsorted(ends, torch.arange(requests * rows_each, device=scores.device), right=True)
        places = (ends - 1).view_as(needs)
        return cls(sources, places, needs, is_verified, torch.cat((places[:, 0], ends[-1:])))

    def pruned(self, tree: Tree) -> Tree:
        """Cuts off the rows that are not verified, so that neither the acceptance rule nor a grammar reaches them."""
        own = torch.arange(tree.tokens.shape[1], device=tree.tokens.device)
        tokens, parents = tree.tokens.where(self.is_verified, _NO_TOKEN), tree.parents.where(self.is_verified, own)
        return replace(tree, tokens=tokens, parents=parents)

    def view(self, whole: PagedView) -> "SharedRowsView":
        assert whole.mask.ancestors is not None
        verified = replace(
            whole,
            rows=replace(whole.rows, starts=self.starts, uniform=False),
            mask=Mask(ancestors=whole.mask.ancestors[self.sources]),
            positions=whole.positions[self.sources],
            addresses=whole.addresses[self.sources],
        )
        return SharedRowsView(self, whole, verified)


@dataclass(frozen=True)
class SharedRowsView:
    """Attention takes the verified rows as they lie. Recurrent layers take whole trees, in which a row repeats."""

    shared: SharedRows
    whole: PagedView
    verified: PagedView

    @property
    def batch_invariant(self) -> bool:
        return False

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        return self.verified.attend(layer, qkv, spec)

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        return self.whole.recur(layer, projected[:, self.shared.places.flatten()], weights)[self.shared.sources]
