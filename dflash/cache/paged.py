"""A paged KV cache on the device, with its page table and lengths, and the view that one forward pass has of it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash.cache.batch import ForwardBatch
from dflash.cache.pages import SCRATCH_PAGE
from dflash.cache.plan import CachePlan, PoolPlan
from dflash.cache.recurrent import RecurrentView
from dflash.ops.address import PageLayout, Rows, map_addresses, move_rows
from dflash.ops.attention import Mask, paged_attention
from dflash.ops.bigram_bonus import TokenHistory
from dflash.ops.delta import DeltaWeights
from dflash.ops.rope import HeadSpec, rope_and_cache


@dataclass(frozen=True)
class PagedView:
    """All that a forward pass knows about its rows. It holds until it is committed."""

    cache: "PagedCache"
    rows: Rows
    mask: Mask
    max_keys: int
    positions: Tensor  # [rows]: where each row is stored, which on a tree's branch is not its rotary position
    addresses: Tensor  # [rows]
    recurrent: RecurrentView | None = None

    @property
    def batch_invariant(self) -> bool:
        return self.rows.batch_invariant

    @property
    def history_addresses(self) -> Tensor:
        """Where the rows' tokens go in the cache's `TokenHistory`."""
        return self.addresses

    def store(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        """Writes the rows' K/V, and returns their queries."""
        return rope_and_cache(qkv, spec, self.cache.pool[layer], self.addresses, self.cache.dtype)

    def attend(self, layer: int, qkv: Tensor, spec: HeadSpec) -> Tensor:
        queries = self.store(layer, qkv, spec)
        return paged_attention(queries, self.cache.pool[layer], self.rows, self.mask, self.max_keys)

    def of_last_rows(self) -> "PagedView":
        """Returns the view of each request's last row alone, for which the rows before it count as cached."""
        slots, starts = self.rows.slots, self.rows.starts
        counts, last = starts.diff(), starts[1:] - 1
        lengths = self.rows.lengths.index_add(0, slots, (counts - 1).clamp(min=0))
        each = torch.arange(len(starts), device=starts.device)
        rows = replace(self.rows, starts=each, lengths=lengths, max_rows=1, uniform=True)
        addresses = self.addresses[last].where(counts > 0, -1)
        return replace(self, rows=rows, positions=self.positions[last], addresses=addresses)

    def recur(self, layer: int, projected: Tensor, weights: DeltaWeights) -> Tensor:
        assert self.recurrent is not None
        return self.recurrent.recur(layer, projected, weights)

    def commit(self, path: Tensor | None, counts: Tensor) -> None:
        """Keeps `counts` rows of each request: those on a tree's `path`, or without one the first."""
        if self.recurrent:
            self.recurrent.commit(path, counts)
        if path is not None:
            self.cache.compact(self.addresses, path)
        self.cache.advance(self.rows.slots, counts)


class PagedCache:
    """One cache group's K/V. `lengths` and `table` have a row for each slot, the dummy slot included.

    A pass writes all its rows after the request's length, and its commit then keeps some. What lies past the length is
    never read, so rejected rows need no cleaning up.
    """

    def __init__(self, pool: PoolPlan, plan: CachePlan, slots: int, device: torch.device) -> None:
        self.group = group = pool.group
        self.layout = PageLayout(plan.page_size // group.ranks, plan.kernel_page_size)
        shape = group.layers, 2, pool.pages * self.layout.page_size, group.kv_heads, group.head_dim
        self.dtype: torch.dtype = getattr(torch, group.dtype)
        self.pool = torch.empty(shape, dtype=torch.uint8 if group.fp8 else self.dtype, device=device)
        self.table = torch.full(
            (slots, plan.request_pages * self.layout.parts), SCRATCH_PAGE, dtype=torch.int32, device=device
        )
        self.lengths = torch.zeros(slots, dtype=torch.int64, device=device)

    def new_token_history(self) -> TokenHistory:
        """Allocates room for a token at each address of each rank, and after those for the padding's address of -1."""
        tokens = self.lengths.new_zeros(self.pool.shape[2] * self.layout.world + 1)
        return TokenHistory(tokens, self.lengths, self.table, self.layout.kernel_page_size * self.layout.world)

    def reset(self, slots: Tensor, lengths: Tensor) -> None:
        """Forgets the slots' last requests. The new ones start with a cached prefix of these lengths."""
        self.lengths.index_copy_(0, slots, lengths)
        self.table.index_fill_(0, slots, SCRATCH_PAGE)

    def assign(self, slots: Tensor, indices: Tensor, pages: Tensor) -> None:
        """Makes `pages[i]` page number `indices[i]` of `slots[i]`."""
        self.table.view(len(self.table), -1, self.layout.parts)[slots, indices] = self.layout.kernel_pages(pages)

    def pages_of(self, slot: int) -> list[int]:
        """Reads a slot's page table back to the host."""
        return (self.table[slot, :: self.layout.parts] // self.layout.parts).tolist()

    def view(self, batch: ForwardBatch, mask: Mask) -> PagedView:
        rows = Rows(
            batch.slots, batch.starts, self.lengths, self.table, self.layout,
            batch.max_rows, batch.uniform, batch.batch_invariant,
        )  # fmt: skip
        positions, addresses = self.lengths.new_empty(batch.total_rows), self.lengths.new_empty(batch.total_rows)
        map_addresses(addresses, positions, rows)
        max_keys = min(batch.max_keys, self.table.shape[1] * self.layout.kernel_page_size * self.layout.world)
        return PagedView(self, rows, mask, max_keys, positions, addresses)

    def compact(self, addresses: Tensor, path: Tensor) -> None:
        """Moves the K/V of a tree's accepted rows to where a chain would have had them."""
        move_rows(self.pool, addresses.view(len(path), -1), path)

    def advance(self, slots: Tensor, counts: Tensor) -> None:
        self.lengths.index_add_(0, slots, counts)


class DraftContext(PagedCache):
    """A proposer's K/V of the target's features, indexed by slot like the target's own."""

    @property
    def ctx_len(self) -> Tensor:
        return self.lengths
