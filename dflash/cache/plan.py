"""How many pages each pool gets. This is arithmetic on shapes: nothing is allocated."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dflash import checks
from dflash.config import EngineOptions
from dflash.errors import OptionError


@dataclass(frozen=True)
class PoolShape:
    """K/V of layers with one life cycle. With a `window`, only that many of a request's last tokens are needed."""

    name: str
    layers: int
    kv_heads: int
    head_dim: int
    item_bytes: int
    window: int | None = None
    ranks: int = 1  # that hold a share of the tokens each

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * self.item_bytes


@dataclass(frozen=True)
class PoolPlan:
    shape: PoolShape | None  # None for the recurrent pool, whose pages are whole states
    pages: int  # the scratch page included
    page_bytes: int

    @property
    def name(self) -> str:
        return self.shape.name if self.shape else "recurrent"

    @property
    def window(self) -> int | None:
        return self.shape.window if self.shape else None

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes


@dataclass(frozen=True)
class CachePlan:
    pools: tuple[PoolPlan, ...]
    page_size: int  # the positions that a page covers in any pool; one that ranks share stores only its part of them
    kernel_page_size: int
    max_seq_len: int
    rows: int  # the most that a step writes past a request's length
    block_size: int  # the most that it adds to that length
    prefix_caching: bool
    interleave: int = 1

    @property
    def paged(self) -> list[PoolPlan]:
        return [pool for pool in self.pools if pool.shape]

    @property
    def states(self) -> PoolPlan | None:
        return None if self.pools[-1].shape else self.pools[-1]

    @property
    def bytes(self) -> int:
        return sum(pool.bytes for pool in self.pools)

    @property
    def request_pages(self) -> int:
        """The width of a page table: a request at its limit still runs a whole block."""
        return math.ceil((self.max_seq_len + self.rows) / self.page_size)

    def pages_for(self, pool: PoolPlan, tokens: int, prefill: int = 0) -> int:
        """The most that a request of this length holds at once."""
        if pool.shape is None:
            return 1
        pages = math.ceil((tokens + self.rows) / self.page_size)
        if pool.window is None:
            return pages
        # The host is a step behind, so it frees late and reserves early; and a window starts anywhere in a page.
        return min(pages, math.ceil((pool.window + prefill + self.block_size + self.rows) / self.page_size) + 1)

    def requests_that_fit(self, tokens: int) -> int:
        return min((pool.pages - 1) // self.pages_for(pool, tokens) for pool in self.pools)


def plan_cache(
    shapes: Sequence[PoolShape],
    options: EngineOptions,
    rows: int,
    position_limit: int,
    spare_bytes: int,
    state_bytes: int = 0,
    block_size: int | None = None,
) -> CachePlan:
    """Sizes the pools. Without `max_bytes` they take what a typical step needs, up to `spare_bytes`.

    Without `max_seq_len` it is the target's `position_limit`, or the longest request that the pools can hold.
    """
    config = options.kv_cache
    longest = options.max_seq_len or position_limit
    if longest > position_limit:
        raise OptionError(f"max_seq_len is {longest}, but the target has only {position_limit} positions")
    if config.avg_seq_len is not None and config.avg_seq_len > longest:
        raise OptionError(f"avg_seq_len ({config.avg_seq_len}) is above max_seq_len ({longest})")
    span, kernel_page = config.page_sizes[0] * options.context_parallel, config.page_sizes[1]
    pools = [PoolPlan(shape, 0, shape.token_bytes * span // shape.ranks) for shape in shapes]
    pools += [PoolPlan(None, 0, state_bytes)] * bool(state_bytes)
    caching, interleave = config.prefix_caching is not False, config.interleave or 1
    empty = CachePlan(tuple(pools), span, kernel_page, longest, rows, block_size or rows, caching, interleave)
    shares = None if config.pool_ratio is None else _shares(config.pool_ratio, pools)

    def bytes_for(pages: list[int]) -> int:
        """The least budget that gives the pools these pages."""
        sizes = [count * pool.page_bytes for count, pool in zip(pages, pools, strict=True)]
        return sum(sizes) if shares is None else max(math.ceil(a / b) + 1 for a, b in zip(sizes, shares, strict=True))

    shortest = options.max_seq_len or config.avg_seq_len or 2  # what `max_seq_len` may shrink to
    least = [1 + empty.pages_for(pool, shortest) for pool in pools]
    budget = config.max_bytes or max(bytes_for(least), min(bytes_for(_typical(empty, options, longest)), spare_bytes))
    if budget < bytes_for(least):
        raise OptionError(
            f"max_bytes is {budget:,}, but one request of max_seq_len needs at least {bytes_for(least):,}; "
            "raise max_bytes, lower max_seq_len, or even out pool_ratio"
        )
    lengths = range(shortest + 1, longest + 1)
    if shares is None:
        affordable = shortest + bisect_right(lengths, budget, key=lambda n: bytes_for(_typical(empty, options, n)))
        pages = _spread(budget, pools, _typical(empty, options, affordable), least)
    else:
        pages = [int(budget * share) // pool.page_bytes for pool, share in zip(pools, shares, strict=True)]
    sized = tuple(PoolPlan(pool.shape, count, pool.page_bytes) for pool, count in zip(pools, pages, strict=True))
    longest = shortest + bisect_right(lengths, 0, key=lambda n: any(empty.pages_for(p, n) >= p.pages for p in sized))
    return replace(empty, pools=sized, max_seq_len=longest)


def _typical(plan: CachePlan, options: EngineOptions, longest: int) -> list[int]:
    """Each pool's pages for one prefill of `longest` tokens beside a batch that decodes, and the scratch page."""
    usual = options.kv_cache.avg_seq_len or longest
    snapshots = min(2 * options.max_batch + 6, 64) * plan.prefix_caching
    return [
        1
        + plan.pages_for(pool, longest, options.max_prefill_tokens)
        + plan.pages_for(pool, usual) * (options.max_batch - 1)
        + snapshots * (pool.shape is None)
        for pool in plan.pools
    ]


def _spread(budget: int, pools: list[PoolPlan], wanted: list[int], least: list[int]) -> list[int]:
    """Scales `wanted` to the budget. A pool that would fall under its least gets that; the others share the rest."""
    pages = [0] * len(pools)
    weight = sum(count * pool.page_bytes for count, pool in zip(wanted, pools, strict=True))
    order = sorted(range(len(pools)), key=lambda index: wanted[index] / least[index])
    for index in order:
        pages[index] = max(least[index], wanted[index] * budget // weight)
        if pages[index] * weight > wanted[index] * budget:
            budget -= pages[index] * pools[index].page_bytes
            weight -= wanted[index] * pools[index].page_bytes
    return pages


def _shares(ratio: Sequence[float], pools: Sequence[PoolPlan]) -> list[float]:
    names = f"the pools here are {', '.join(pool.name for pool in pools)}"
    try:
        shares = [checks.number("each share of pool_ratio", share, 1e-9, 1) for share in ratio]
    except OptionError as error:
        raise OptionError(f"{error}; {names}") from None
    if len(shares) != len(pools):
        raise OptionError(f"pool_ratio needs one share for each pool and has {len(shares)}; {names}")
    if abs(sum(shares) - 1) > 1e-6:
        raise OptionError(f"pool_ratio must sum to 1, not {sum(shares):.7g}; {names}")
    return shares
