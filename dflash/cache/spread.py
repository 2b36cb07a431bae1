"""Context parallelism: a pool that holds this rank's share of each request's tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.paged import Batch, PagedCache, PagedView
from dflash.cache.plan import CachePlan
from dflash.ops.attention import Mask
from dflash.ops.rope import HeadSpec
from dflash.ops.shares import attention_share, merge_shares
from dflash.parallel.group import ALONE, Group


@dataclass(frozen=True)
class SpreadView(PagedView):
    """Every rank has all the queries, and ends with the whole result."""

    ranks: Group = ALONE

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        share = attention_share(self.store(layer, qkv, spec), self.pool[layer], self.rows, self.max_keys)
        return merge_shares(self.ranks.gather(share), self.pool.dtype)


class SpreadCache(PagedCache):
    """Lengths and page tables are the same on all ranks."""

    def __init__(self, plan: CachePlan, slots: int, dtype: torch.dtype, device: torch.device, ranks: Group) -> None:
        super().__init__(plan.pools[0], plan, slots, dtype, device)
        self.layout = replace(self.layout, world=ranks.size, rank=ranks.rank, interleave=plan.interleave)
        self._ranks = ranks

    def view(self, batch: Batch, mask: Mask) -> PagedView:
        assert mask.causal
        assert mask.ancestors is None
        return SpreadView(**vars(super().view(batch, mask)), ranks=self._ranks)


def target_cache(plan: CachePlan, slots: int, dtype: torch.dtype, device: torch.device, ranks: Group) -> PagedCache:
    if ranks.alone:
        return PagedCache(plan.pools[0], plan, slots, dtype, device)
    return SpreadCache(plan, slots, dtype, device, ranks)
