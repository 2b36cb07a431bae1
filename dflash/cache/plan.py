"""Plans how many pages each cache group's pool gets. This is arithmetic on shapes: nothing is allocated."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dflash import checks
from dflash.cache.groups import CacheGroup, CacheKind, CacheOwner
from dflash.config import EngineOptions
from dflash.errors import OptionError

# Where memory is short and no `max_seq_len` is given, all else gives way to the first of these that can be reached.
CONTEXT_GOALS = (16384, 8192, 4096, 2048)
_MAX_SNAPSHOTS = 64


@dataclass(frozen=True)
class PoolPlan:
    group: CacheGroup
    pages: int  # the scratch page included
    page_bytes: int

    @property
    def name(self) -> str:
        return self.group.name

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes


@dataclass(frozen=True)
class CachePlan:
    pools: tuple[PoolPlan, ...]
    page_size: int  # the positions that a page covers in any pool; one that ranks share stores only its part of them
    kernel_page_size: int
    max_seq_len: int
    step_rows: int  # the most rows that a step writes past a request's length
    step_tokens: int  # the most tokens that a step adds to that length
    prefix_caching: bool
    interleave: int = 1
    caches_answers: bool = True  # else the prefix cache takes only what prompts fill

    @property
    def paged(self) -> list[PoolPlan]:
        return [pool for pool in self.pools if pool.group.is_paged]

    @property
    def target(self) -> PoolPlan:
        """The pool of the target's K/V."""
        return next(pool for pool in self.paged if pool.group.owner is CacheOwner.TARGET)

    @property
    def recurrent(self) -> PoolPlan | None:
        return next((pool for pool in self.pools if pool.group.kind is CacheKind.RECURRENT), None)

    @property
    def bytes(self) -> int:
        return sum(pool.bytes for pool in self.pools)

    @property
    def request_pages(self) -> int:
        """The width of a page table: a request at its limit still runs a whole block."""
        return math.ceil((self.max_seq_len + self.step_rows) / self.page_size)

    def pages_for(self, pool: PoolPlan, tokens: int, prefill: int = 0) -> int:
        """Returns the most pages that a request of this length holds at once."""
        if not pool.group.is_paged:
            return 1
        pages = math.ceil((tokens + self.step_rows) / self.page_size)
        if pool.group.window is None:
            return pages
        # The host is a step behind, so it frees late and reserves early; and a window starts anywhere in a page.
        reach = pool.group.window + prefill + self.step_tokens + self.step_rows
        return min(pages, math.ceil(reach / self.page_size) + 1)

    def cacheable(self, tokens: int, prompt_tokens: int) -> int:
        """Returns how many of a request's first `tokens` the prefix cache may take."""
        return tokens if self.caches_answers else min(tokens, prompt_tokens)

    def requests_that_fit(self, tokens: int) -> int:
        return min((pool.pages - 1) // self.pages_for(pool, tokens) for pool in self.pools)


class CachePlanner:
    """Divides a budget of bytes among the pools. Making one checks the options that concern the caches."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        options: EngineOptions,
        step_rows: int,
        step_tokens: int,
        max_positions: int,
        caches_answers: bool = True,
    ) -> None:
        self._options, config = options, options.kv_cache
        longest = options.max_seq_len or max_positions
        if longest > max_positions:
            raise OptionError(f"max_seq_len is {longest}, but the target has only {max_positions} positions")
        if config.avg_seq_len is not None and config.avg_seq_len > longest:
            raise OptionError(f"avg_seq_len ({config.avg_seq_len}) is above max_seq_len ({longest})")
        page_size, kernel_page_size = config.page_sizes
        span = page_size * options.context_parallel
        self.empty = CachePlan(
            pools=tuple(PoolPlan(group, 0, group.page_bytes(span)) for group in groups),
            page_size=span,
            kernel_page_size=kernel_page_size,
            max_seq_len=longest,
            step_rows=step_rows,
            step_tokens=step_tokens,
            prefix_caching=config.prefix_caching is not False,
            interleave=config.interleave or 1,
            caches_answers=caches_answers,
        )
        self._shares = None if config.pool_ratio is None else _checked_shares(config.pool_ratio, groups)
        self._shortest = options.max_seq_len or config.avg_seq_len or 2
        self.context_goals = sorted({min(longest, max(goal, self._shortest)) for goal in CONTEXT_GOALS}, reverse=True)
        if options.max_seq_len:
            self.context_goals = [options.max_seq_len]
        self.snapshots = min(2 * options.max_batch + 6, _MAX_SNAPSHOTS) if self.empty.prefix_caching else 0
        if config.max_bytes and config.max_bytes < (least := self.least_bytes(self._shortest)):
            raise OptionError(
                f"max_bytes is {config.max_bytes:,}, but one request of max_seq_len needs at least {least:,}; "
                "raise max_bytes, lower max_seq_len, or even out pool_ratio"
            )

    def least_bytes(self, context: int, states: int = 1) -> int:
        """Returns the budget that holds one request of `context` tokens, and so many recurrent states."""
        return self._budget_for(self._least_pages(context, states))

    def typical_bytes(self) -> int:
        """Returns the budget beyond which the pools would hardly be used."""
        return self._budget_for(self._typical_pages(self.empty.max_seq_len))

    def plan(self, budget: int) -> CachePlan:
        """Sizes the pools. Without `max_seq_len`, it becomes the longest request that they hold."""
        empty = self.empty
        if self._shares is None:
            pages = self._default_pages(budget)
        else:
            pages = [int(budget * share) // p.page_bytes for p, share in zip(empty.pools, self._shares, strict=True)]
        pools = tuple(replace(pool, pages=count) for pool, count in zip(empty.pools, pages, strict=True))

        def overflows(length: int) -> bool:
            return any(empty.pages_for(pool, length) >= pool.pages for pool in pools)

        longer = range(self._shortest + 1, empty.max_seq_len + 1)
        return replace(empty, pools=pools, max_seq_len=self._shortest + bisect_right(longer, False, key=overflows))

    def _default_pages(self, budget: int) -> list[int]:
        """Context comes first, then a state for each request of the batch. The rest follows a typical step."""
        context = next((goal for goal in self.context_goals if self.least_bytes(goal) <= budget), self._shortest)
        batch = range(2, self._options.max_batch + 1)
        states = 1 + bisect_right(batch, budget, key=lambda count: self.least_bytes(context, count))
        longer = range(context + 1, self.empty.max_seq_len + 1)
        affordable = context + bisect_right(longer, budget, key=lambda n: self._budget_for(self._typical_pages(n)))
        return _scaled(self._typical_pages(affordable), self._least_pages(context, states), self.empty.pools, budget)

    def _least_pages(self, context: int, states: int) -> list[int]:
        empty = self.empty
        return [1 + (empty.pages_for(pool, context) if pool.group.is_paged else states) for pool in empty.pools]

    def _typical_pages(self, longest: int) -> list[int]:
        """Counts one prefill of `longest` tokens beside a batch that decodes, the snapshots, and the scratch page."""
        empty, options = self.empty, self._options
        usual = options.kv_cache.avg_seq_len or longest
        return [
            1
            + empty.pages_for(pool, longest, options.max_prefill_tokens)
            + empty.pages_for(pool, usual) * (options.max_batch - 1)
            + (0 if pool.group.is_paged else self.snapshots)
            for pool in empty.pools
        ]

    def _budget_for(self, pages: list[int]) -> int:
        sizes = [count * pool.page_bytes for count, pool in zip(pages, self.empty.pools, strict=True)]
        if self._shares is None:
            return sum(sizes)
        return max(math.ceil(size / share) + 1 for size, share in zip(sizes, self._shares, strict=True))


def _scaled(wanted: list[int], least: list[int], pools: Sequence[PoolPlan], budget: int) -> list[int]:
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


def _checked_shares(ratio: Sequence[float], groups: Sequence[CacheGroup]) -> list[float]:
    names = f"the pools here are {', '.join(group.name for group in groups)}"
    try:
        shares = [checks.number("each share of pool_ratio", share, 1e-9, 1) for share in ratio]
    except OptionError as error:
        raise OptionError(f"{error}; {names}") from None
    if len(shares) != len(groups):
        raise OptionError(f"pool_ratio needs one share for each pool and has {len(shares)}; {names}")
    if abs(sum(shares) - 1) > 1e-6:
        raise OptionError(f"pool_ratio must sum to 1, not {sum(shares):.7g}; {names}")
    return shares
