"""The slot mapping: from a request's positions to addresses in a pool of the KV cache."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dflash.ops.dispatch import op


@dataclass(frozen=True)
class PageLayout:
    """How a pool's pages hold a request's tokens.

    Under context parallelism a page on each of `world` ranks covers `page_size * world` positions together, dealt
    out in runs of `interleave`. A page table lists *kernel pages*, each a `page_size / kernel_page_size`-th of a
    page. A pool of recurrent states is not `mapped`: its tokens have no addresses.
    """

    page_size: int
    kernel_page_size: int
    world: int = 1
    rank: int = 0
    interleave: int = 1
    mapped: bool = True

    def __post_init__(self) -> None:
        if self.page_size % self.kernel_page_size or self.page_size % self.interleave:
            raise ValueError(f"the kernel page size and the interleave must divide the page size: {self}")

    @property
    def parts(self) -> int:
        """Kernel pages in a page."""
        return self.page_size // self.kernel_page_size

    def positions(self, tokens: Tensor) -> Tensor:
        """Where this rank's tokens of these numbers stand in their request."""
        return (tokens // self.interleave * self.world + self.rank) * self.interleave + tokens % self.interleave

    def kernel_pages(self, pages: Tensor) -> Tensor:
        """`[n]` pages as `[n, parts]` entries of a page table."""
        return (pages[:, None] * self.parts + torch.arange(self.parts, device=pages.device)).int()


@dataclass(frozen=True)
class Rows:
    """The rows of a forward pass. Request `i` has rows `starts[i]` to `starts[i + 1]`, after its cached tokens.

    A pass that is not uniform may be padded, with requests that have no rows and with rows after the last request's.
    An op's result for such a row may be anything.
    """

    slots: Tensor  # [requests]
    starts: Tensor  # [requests + 1]
    lengths: Tensor  # [all slots]: the tokens already cached
    table: Tensor  # [all slots, kernel pages], int32
    layout: PageLayout
    max_rows: int  # no request has more rows than this
    uniform: bool  # every request has exactly `max_rows` rows
    batch_invariant: bool = False  # a row's result must not depend on the other requests
    shared: dict[Any, Any] = field(default_factory=dict, init=False)  # what a pass's first layer leaves for the others

    def spans(self) -> list[tuple[int, int, int]]:
        """The slot, start and end of each request that has rows. It reads them back to the host."""
        starts = self.starts.tolist()
        return [span for span in zip(self.slots.tolist(), starts, starts[1:], strict=False) if span[1] < span[2]]


@op
def map_addresses(addresses: Tensor, positions: Tensor, rows: Rows) -> None:
    """Fills both buffers with one entry for each row.

    The address is -1 where another rank owns the token. Past the last row it is -1 and the position is 0.
    A layout that is not mapped leaves `addresses` untouched.
    """
    layout = rows.layout
    index = torch.arange(len(addresses), device=addresses.device)
    real = index < rows.starts[-1]
    request = torch.bucketize(index, rows.starts[1:], right=True).where(real, 0)
    slots = rows.slots[request]
    positions.copy_((rows.lengths[slots] + index - rows.starts[request]).where(real, 0))
    if not layout.mapped:
        return
    run = positions // layout.interleave
    local = run // layout.world * layout.interleave + positions % layout.interleave  # counts this rank's tokens
    page = rows.table[slots, local // layout.kernel_page_size].long()
    mine = real & (run % layout.world == layout.rank)
    addresses.copy_((page * layout.kernel_page_size + local % layout.kernel_page_size).where(mine, -1))


@op
def move_rows(pool: Tensor, addresses: Tensor, path: Tensor) -> None:
    """Moves each request's row `path[i]` to its row `i`, in every layer of `[layers, 2, tokens, heads, head_dim]`.

    `addresses` is `[requests, rows]` and `path` `[requests, depth]`, with `path[i] >= i`.
    """
    pool[:, :, addresses[:, : path.shape[1]]] = pool[:, :, addresses.gather(1, path)]
