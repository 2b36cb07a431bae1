"""How many pages each pool gets. This is arithmetic on shapes: nothing is allocated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dflash import checks
from dflash.config import EngineOptions
from dflash.errors import OptionError


@dataclass(frozen=True)
class PoolShape:
    name: str
    layers: int
    kv_heads: int
    head_dim: int
    item_bytes: int

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * self.item_bytes


@dataclass(frozen=True)
class PoolPlan:
    shape: PoolShape
    pages: int  # the scratch page included
    page_bytes: int


@dataclass(frozen=True)
class CachePlan:
    pools: tuple[PoolPlan, ...]
    page_size: int
    kernel_page_size: int
    max_seq_len: int
    rows: int  # the most that a step writes past a request's length

    @property
    def request_pages(self) -> int:
        """The width of a page table: a request at its limit still runs a whole block."""
        return math.ceil((self.max_seq_len + self.rows) / self.page_size)


def plan_cache(
    shapes: Sequence[PoolShape], options: EngineOptions, rows: int, position_limit: int, spare_bytes: int
) -> CachePlan:
    """Sizes the pools. Without `max_bytes` they take what the batch needs, up to `spare_bytes`.

    Without `max_seq_len` it is the target's `position_limit`, or the longest request that the pools can hold.
    """
    config = options.kv_cache
    page_size, kernel_page_size = config.page_sizes
    longest = options.max_seq_len or position_limit
    if longest > position_limit:
        raise OptionError(f"max_seq_len is {longest}, but the target has only {position_limit} positions")
    if config.avg_seq_len is not None and config.avg_seq_len > longest:
        raise OptionError(f"avg_seq_len ({config.avg_seq_len}) is above max_seq_len ({longest})")

    def pages_for(tokens: int) -> int:
        return math.ceil((tokens + rows) / page_size)

    page_bytes = [shape.token_bytes * page_size for shape in shapes]
    shares = _shares(config.pool_ratio, shapes) if config.pool_ratio is not None else None

    def bytes_for(pages: int) -> int:
        """The least budget that gives every pool this many pages."""
        if shares is None:
            return pages * sum(page_bytes)
        return max(math.ceil(pages * size / share) + 1 for size, share in zip(page_bytes, shares, strict=True))

    least = bytes_for(1 + pages_for(options.max_seq_len or config.avg_seq_len or 2))
    typical = bytes_for(1 + pages_for(longest) + (options.max_batch - 1) * pages_for(config.avg_seq_len or longest))
    budget = config.max_bytes or max(least, min(typical, spare_bytes))
    if budget < least:
        raise OptionError(
            f"max_bytes is {budget:,}, but one request of max_seq_len needs at least {least:,}; "
            "raise max_bytes, lower max_seq_len, or even out pool_ratio"
        )
    if shares is None:
        pages = [budget // sum(page_bytes)] * len(shapes)
    else:
        pages = [int(budget * share) // size for size, share in zip(page_bytes, shares, strict=True)]
    pools = tuple(PoolPlan(*pool) for pool in zip(shapes, pages, page_bytes, strict=True))
    return CachePlan(pools, page_size, kernel_page_size, min(longest, (min(pages) - 1) * page_size - rows), rows)


def _shares(ratio: Sequence[float], shapes: Sequence[PoolShape]) -> list[float]:
    pools = f"the pools here are {', '.join(shape.name for shape in shapes)}"
    try:
        shares = [checks.number("each share of pool_ratio", share, 0, 1, above=True) for share in ratio]
    except OptionError as error:
        raise OptionError(f"{error}; {pools}") from None
    if len(shares) != len(shapes):
        raise OptionError(f"pool_ratio needs one share for each pool and has {len(shares)}; {pools}")
    if abs(sum(shares) - 1) > 1e-6:
        raise OptionError(f"pool_ratio must sum to 1, not {sum(shares):.7g}; {pools}")
    return shares
