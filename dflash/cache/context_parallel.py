"""Context parallelism: a KV cache that holds this rank's part of each request's tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.paged import PagedCache, PagedView
from dflash.cache.plan import CachePlan
from dflash.ops.attention import Mask
from dflash.ops.context_parallel import merge_partial_attention, partial_attention
from dflash.ops.rope import HeadSpec
from dflash.parallel.group import ALONE, Group


@dataclass(frozen=True)
class ContextParallelView(PagedView):
    """Every rank has all the queries, and ends with the whole result."""

    ranks: Group = ALONE

    @property
    def history_addresses(self) -> Tensor:
        """Every rank keeps all tokens, as if its pages were as large as those of all ranks together."""
        rows, positions = self.rows, self.positions
        size = rows.layout.kernel_page_size * rows.layout.world
        index = torch.arange(len(positions), device=positions.device)
        request = torch.bucketize(index, rows.starts[1:-1], right=True)
        pages = rows.table[rows.slots[request], positions // size].long()
        return (pages * size + positions % size).where(index < rows.starts[-1], -1)

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        pool = self.cache.pool
        part = partial_attention(self.store(layer, qkv, spec), pool[layer], self.rows, self.max_keys)
        return merge_partial_attention(self.ranks.all_gather(part), self.cache.dtype)


class ContextParallelCache(PagedCache):
    """Lengths and page tables are the same on all ranks."""

    def __init__(self, plan: CachePlan, slots: int, device: torch.device, ranks: Group) -> None:
        super().__init__(plan.target, plan, slots, device)
        self.layout = replace(self.layout, world=ranks.size, rank=ranks.rank, interleave=plan.interleave)
        self._ranks = ranks

    def view(self, batch: ForwardBatch, mask: Mask) -> PagedView:
        assert mask.causal
        assert mask.ancestors is None
        return ContextParallelView(**vars(super().view(batch, mask)), ranks=self._ranks)


def target_cache(plan: CachePlan, slots: int, device: torch.device, ranks: Group) -> PagedCache:
    if ranks.alone:
        return PagedCache(plan.target, plan, slots, device)
    return ContextParallelCache(plan, slots, device, ranks)
