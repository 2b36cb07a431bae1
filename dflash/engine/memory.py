"""What each running request holds in the pools, and what a new one can reuse.

A full page is known by a key: a hash of its tokens and of all before them. The draft context depends on those tokens
alone, so one key serves every pool. Only full pages are shared, and a request writes only past its length.
"""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

from dflash.cache.pages import SCRATCH_PAGE, PageAllocator
from dflash.cache.plan import CachePlan
from dflash.engine.snapshots import Snapshots
from dflash.engine.state import Request
from dflash.engine.work import Admission, Work


@dataclass
class _Run:
    """A request's pages in one pool, in order. Those before number `first` are outside the window."""

    pool: PageAllocator
    first: int
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Memory:
    def __init__(self, plan: CachePlan, max_prefill_tokens: int) -> None:
        self.plan = plan
        self.allocators = [PageAllocator(pool.pages) for pool in plan.pools]
        self.snapshots = Snapshots(self.allocators[-1], plan) if plan.states else None
        self.prefix_hit_tokens = 0
        self._paged = self.allocators[: len(plan.paged)]
        self._windows = [pool.window for pool in plan.paged]
        self._max_prefill_tokens = max_prefill_tokens
        self._runs: dict[Request, list[_Run]] = {}

    def admit(self, request: Request, slot: int, reach: int, work: Work) -> bool:
        """Takes all that the request needs up to `reach` tokens, starting from the longest cached prefix."""
        if self.snapshots and not self.snapshots.free:
            return False
        size, firsts = self.plan.page_size, self._first_pages(request.length)
        keys = self._keys(request, (request.length - 1) // size)  # one token is always left to prefill
        known = [_end_of_run(pool, keys, first) for pool, first in zip(self._paged, firsts, strict=True)]
        hit = self.snapshots.longest(keys[: min(known)]) if self.snapshots else min(known)
        runs = [
            _Run(pool, first, [pool.share(key) for key in keys[first:hit]])
            for pool, first in zip(self._paged, firsts, strict=True)
        ]
        if not self._has_room(runs, reach):
            _release(runs)
            return False
        # A prompt that shares a prefix with this one, and is shorter, needs pages from before this one's window.
        for run, first in zip(runs, self._first_pages(request.length - self._max_prefill_tokens), strict=True):
            if run.first > hit and run.pool.free >= self._pages(reach) - max(first, hit):
                run.first = max(first, hit)
        for run, news in zip(runs, work.new_pages, strict=True):
            news += [(slot, index, page) for index, page in enumerate(run.pages, run.first)]
        self._runs[request], request.slot, request.published = runs, slot, hit
        request.unfilled = request.span(hit * size, request.length)
        self.prefix_hit_tokens += hit * size * (not request.tokens)
        self.grow(request, reach, work)
        states = self.snapshots.admit(request, hit, known[0], work) if self.snapshots else (SCRATCH_PAGE,) * 2
        work.admitted.append(Admission(request, slot, hit * size, *states))
        return True

    def grow(self, request: Request, reach: int, work: Work) -> bool:
        assert request.slot is not None
        runs, end = self._runs[request], self._pages(reach)
        if not self._has_room(runs, reach):
            return False
        for run, news in zip(runs, work.new_pages, strict=True):
            for page in run.pool.take(end - run.end):
                news.append((request.slot, run.end, page))
                run.pages.append(page)
        request.capacity = end * self.plan.page_size
        return True

    def settle(self, request: Request) -> None:
        """Publishes the pages that have filled up, and frees those that have left the window.

        All of the request's scheduled passes must have been launched.
        """
        runs, cached = self._runs[request], request.length - len(request.unfilled)
        if self.plan.prefix_caching and (full := cached // self.plan.page_size) > request.published:
            keys = self._keys(request, full)
            for run in runs:
                for index in range(max(run.first, request.published), full):
                    run.pool.publish(run.pages[index - run.first], keys[index])
            request.published = full
            if self.snapshots:
                self.snapshots.collect(request, cached)
        if self._windows[-1] is not None:
            run = runs[-1]
            if (gone := self._first_pages(cached)[-1] - run.first) > 0:
                run.pool.give_back(run.pages[:gone], evict_first=True)
                run.first, run.pages = run.first + gone, run.pages[gone:]

    def release(self, request: Request) -> None:
        self.settle(request)
        _release(self._runs.pop(request))
        if self.snapshots:
            self.snapshots.release(request)
        if request.finish_reason == "error" or request.nonfinite_drafts:  # its pages may hold NaN
            for pool in self.allocators:
                for key in request.keys:
                    pool.forget(key)
        request.slot, request.capacity = None, 0

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.plan.page_size)

    def _has_room(self, runs: list[_Run], reach: int) -> bool:
        end = self._pages(reach)
        return all(run.pool.free >= end - run.end for run in runs)

    def _first_pages(self, length: int) -> list[int]:
        """In each pool, the first page that a block at this position reads."""
        return [max(0, length - window + 1) // self.plan.page_size if window else 0 for window in self._windows]

    def _keys(self, request: Request, pages: int) -> list[bytes]:
        keys, size = request.keys, self.plan.page_size
        for index in range(len(keys), pages * self.plan.prefix_caching):
            tokens = array("q", request.span(index * size, (index + 1) * size)).tobytes()
            keys.append(blake2b((keys[-1] if keys else b"") + tokens, digest_size=16).digest())
        return keys if len(keys) == pages else keys[:pages]


def _end_of_run(pool: PageAllocator, keys: list[bytes], first: int) -> int:
    return next((index for index in range(first, len(keys)) if keys[index] not in pool), len(keys))


def _release(runs: list[_Run]) -> None:
    """Last page first: a prefix is then evicted from its end."""
    for run in runs:
        run.pool.give_back(reversed(run.pages))
