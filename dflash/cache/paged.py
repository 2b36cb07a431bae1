"""A pool of K/V on the device, with its page table and lengths, and the view that one forward pass has of it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dflash.cache.pages import SCRATCH_PAGE
from dflash.cache.plan import CachePlan, PoolPlan
from dflash.cache.recurrent import RecurrentView
from dflash.ops.address import PageLayout, Rows, map_addresses, move_rows
from dflash.ops.attention import Mask, paged_attention
from dflash.ops.echo import Text
from dflash.ops.rope import HeadSpec, rope_and_cache


@dataclass(frozen=True)
class Batch:
    """Which requests a pass runs, and with how many rows each."""

    slots: Tensor  # [requests]
    starts: Tensor  # [requests + 1]
    total: int
    most: int
    uniform: bool
    max_keys: int  # the host's bound on a request's length after the pass

    @classmethod
    def of_blocks(cls, slots: Tensor, rows: int, max_keys: int) -> "Batch":
        return cls(slots, _even_starts(len(slots), rows, slots.device), len(slots) * rows, rows, True, max_keys)


@cache
def _even_starts(requests: int, rows: int, device: torch.device) -> Tensor:
    """Never evicted: captured graphs read these."""
    return torch.arange(requests + 1, device=device) * rows


@dataclass(frozen=True)
class PagedView:
    """All that a forward pass knows about its rows. It holds until the cache's lengths advance."""

    pool: Tensor
    rows: Rows
    mask: Mask
    max_keys: int
    positions: Tensor  # [rows]: where each row is stored, which on a tree's branch is not its rotary position
    addresses: Tensor  # [rows]
    recurrent: RecurrentView | None = None

    def store(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        return rope_and_cache(qkv, spec, self.pool[layer], self.addresses)

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        return paged_attention(self.store(layer, qkv, spec), self.pool[layer], self.rows, self.mask, self.max_keys)

    def recur(self, *arguments: Any) -> Tensor:
        assert self.recurrent is not None
        return self.recurrent.recur(*arguments)

    def keep(self, path: Tensor) -> None:
        """Moves the accepted rows of a tree to the front of their block."""
        move_rows(self.pool, self.addresses.view(len(path), -1), path)


class PagedCache:
    """`lengths` and `table` have a row for each slot, the dummy slot included.

    A pass writes all its rows after the request's length, and `advance` then keeps the first few. What lies past the
    length is never read, so rejected rows need no cleaning up.
    """

    def __init__(self, pool: PoolPlan, plan: CachePlan, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        shape = pool.shape
        assert shape is not None
        self.layout = PageLayout(plan.page_size // shape.ranks, plan.kernel_page_size)
        tokens = pool.pages * self.layout.page_size
        self.pool = torch.empty(shape.layers, 2, tokens, shape.kv_heads, shape.head_dim, dtype=dtype, device=device)
        self.table = torch.full(
            (slots, plan.request_pages * self.layout.parts), SCRATCH_PAGE, dtype=torch.int32, device=device
        )
        self.lengths = torch.zeros(slots, dtype=torch.int64, device=device)

    def new_text(self) -> Text:
        """Room for a token at each address, and after those for the padding's address of -1."""
        tokens = self.lengths.new_zeros(self.pool.shape[2] + 1)
        return Text(tokens, self.lengths, self.table, self.layout.kernel_page_size)

    def reset(self, slots: Tensor, lengths: Tensor) -> None:
        """Forgets the slots' last requests. The new ones start with a cached prefix of these lengths."""
        self.lengths.index_copy_(0, slots, lengths)
        self.table.index_fill_(0, slots, SCRATCH_PAGE)

    def assign(self, slots: Tensor, indices: Tensor, pages: Tensor) -> None:
        """Makes `pages[i]` page number `indices[i]` of `slots[i]`."""
        self.table.view(len(self.table), -1, self.layout.parts)[slots, indices] = self.layout.kernel_pages(pages)

    def view(self, batch: Batch, mask: Mask) -> PagedView:
        rows = Rows(batch.slots, batch.starts, self.lengths, self.table, self.layout, batch.most, batch.uniform)
        positions, addresses = self.lengths.new_empty(batch.total), self.lengths.new_empty(batch.total)
        map_addresses(addresses, positions, rows)
        max_keys = min(batch.max_keys, self.table.shape[1] * self.layout.kernel_page_size * self.layout.world)
        return PagedView(self.pool, rows, mask, max_keys, positions, addresses)

    def advance(self, slots: Tensor, counts: Tensor) -> None:
        self.lengths.index_add_(0, slots, counts)


class DraftContext(PagedCache):
    """The drafter's K/V of the target's features, indexed by slot like the target's own."""

    @property
    def ctx_len(self) -> Tensor:
        return self.lengths
