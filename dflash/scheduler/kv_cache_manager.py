"""The KV cache manager: which pages each running request holds, and the prefix cache from which a new one starts.

A full page is known by a key: a hash of its tokens and of all before them. The draft context depends on those tokens
alone, so one key serves every cache group. Only full pages are shared, and a request writes only past its length.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from hashlib import blake2b

from dflash.cache.groups import CacheGroup, CacheOwner
from dflash.cache.pages import PageAllocator
from dflash.cache.plan import CachePlan
from dflash.scheduler.output import Admission, SchedulerOutput
from dflash.scheduler.request import Request
from dflash.scheduler.snapshots import Snapshots


@dataclass
class HeldPages:
    """A request's pages in one cache group, in order. Those before number `first` are outside the window."""

    group: CacheGroup
    allocator: PageAllocator
    first: int
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def cached_until(self, keys: list[bytes]) -> int:
        """Returns the number of the first page from `first` on that the prefix cache lacks."""
        return min(self.first, len(keys)) + self.allocator.count_cached(keys[self.first :])


class KVCacheManager:
    def __init__(self, plan: CachePlan, max_prefill_tokens: int) -> None:
        self.plan = plan
        self.allocators = {pool.name: PageAllocator(pool.pages) for pool in plan.pools}
        self.snapshots = Snapshots(self.allocators[plan.recurrent.name], plan) if plan.recurrent else None
        self.held: dict[Request, list[HeldPages]] = {}
        self._groups = [pool.group for pool in plan.paged]
        self._max_prefill_tokens = max_prefill_tokens

    def free_pages(self, group: CacheGroup) -> int:
        """Counts what a new request could have, cached prefixes included."""
        return self.snapshots.free if self.snapshots and not group.is_paged else self.allocators[group.name].free

    def admit(self, request: Request, slot: int, reach: int, output: SchedulerOutput) -> Admission | None:
        """Allocates all that the request needs up to `reach` tokens, starting from the longest cached prefix."""
        if self.snapshots and not self.snapshots.free:
            return None
        keys = self._keys(request, (request.length - 1) // self.plan.page_size)  # one token is always left to prefill
        keys = [] if request.scores_its_prompt else keys
        held = [HeldPages(g, self.allocators[g.name], self._first_page(g, request.length)) for g in self._groups]
        cached = [own.cached_until(keys) for own in held]
        hit = self.snapshots.longest(keys[: min(cached)]) if self.snapshots else min(cached)
        for own in held:
            own.pages = own.allocator.share(keys[own.first : hit])
        if not self._has_room(held, reach):
            _give_back(held)
            return None
        for own in held:
            self._widen_window(own, request, hit, reach)
            output.new_pages[own.group.name].add(slot, own.first, own.pages)
        self.held[request] = held
        request.slot, request.published_pages, request.settle_at = slot, hit, 0
        request.unfilled = request.length - hit * self.plan.page_size
        self.grow(request, reach, output)
        admission = Admission(request, slot, hit * self.plan.page_size)
        if not self.snapshots:
            return admission
        branch = min(pages for own, pages in zip(held, cached, strict=True) if own.group.owner is CacheOwner.TARGET)
        state, snapshot = self.snapshots.admit(request, hit, branch, output)
        return admission._replace(state=state, snapshot=snapshot)

    def _widen_window(self, own: HeldPages, request: Request, hit: int, reach: int) -> None:
        """A later prompt that shares a prefix with this one, and is shorter, needs pages from before this window."""
        first = max(hit, self._first_page(own.group, request.length - self._max_prefill_tokens))
        if own.first > hit and own.allocator.free >= self._pages(reach) - first:
            own.first = first

    def grow(self, request: Request, reach: int, output: SchedulerOutput) -> bool:
        """Allocates the request's pages up to `reach` tokens, in every group or in none."""
        assert request.slot is not None
        held, end = self.held[request], self._pages(reach)
        if not self._has_room(held, reach):
            return False
        for own in held:
            number = own.end
            pages = own.allocator.take(end - number)
            output.new_pages[own.group.name].add(request.slot, number, pages)
            own.pages += pages
        request.capacity = end * self.plan.page_size
        return True

    def settle(self, request: Request) -> None:
        """Publishes the pages that have filled up, and frees those that have left the window.

        All of the request's scheduled passes must have been launched.
        """
        held, cached = self.held[request], request.length - request.unfilled
        full = self.plan.cacheable(cached, len(request.prompt)) // self.plan.page_size
        request.settle_at = (cached // self.plan.page_size + 1) * self.plan.page_size
        if full > request.published_pages and (keys := self._keys(request, full)):
            for own in held:
                for number in range(max(own.first, request.published_pages), full):
                    own.allocator.publish(own.pages[number - own.first], keys[number])
            request.published_pages = full
            if self.snapshots:
                self.snapshots.collect(request, cached)
        for own in held:
            if not own.group.window:
                continue
            if (gone := self._first_page(own.group, cached) - own.first) > 0:
                own.allocator.give_back(own.pages[:gone], evict_first=True)
                own.first, own.pages = own.first + gone, own.pages[gone:]
            request.settle_at = min(request.settle_at, (own.first + 1) * self.plan.page_size + own.group.window - 1)

    def release(self, request: Request) -> None:
        self.settle(request)
        _give_back(self.held.pop(request))
        if self.snapshots:
            self.snapshots.release(request)
        if request.progress.failure or request.progress.nonfinite_drafts:  # its pages may hold NaN, or nothing
            for allocator in self.allocators.values():
                for key in request.page_keys:
                    allocator.forget(key)
        request.slot, request.capacity = None, 0

    def check_invariants(self) -> None:
        counts = {name: Counter[int]() for name in self.allocators}
        for request, held in self.held.items():
            for own in held:
                counts[own.group.name].update(own.pages)
                assert own.end * self.plan.page_size == request.capacity, "a group's pages end elsewhere"
                writable = own.pages[max(0, request.published_pages - own.first) :]
                assert all(map(own.allocator.is_writable, writable)), "a request writes to a shared page"
        if self.snapshots and self.plan.recurrent:
            states = self.snapshots.held_states()
            counts[self.plan.recurrent.name].update(states)
            assert all(map(self.allocators[self.plan.recurrent.name].is_writable, states)), "a state is shared"
        for name, allocator in self.allocators.items():
            allocator.check_invariants(counts[name])

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.plan.page_size)

    def _has_room(self, held: list[HeldPages], reach: int) -> bool:
        end = self._pages(reach)
        return all(own.allocator.free >= end - own.end for own in held)

    def _first_page(self, group: CacheGroup, length: int) -> int:
        """Returns the first page that a block at this position reads."""
        return max(0, length - group.window + 1) // self.plan.page_size if group.window else 0

    def _keys(self, request: Request, pages: int) -> list[bytes]:
        """Returns the keys of the request's first pages, or none if it does not use the prefix cache."""
        if not request.shares_pages(self.plan.prefix_caching):
            return []
        keys, size = request.page_keys, self.plan.page_size
        tokens = array("q", request.span(len(keys) * size, pages * size))
        root = b"" if self.plan.prefix_caching else str(request.origin).encode()  # which only its prompt's choices have
        data, page_bytes, key = tokens.tobytes(), size * tokens.itemsize, keys[-1] if keys else root
        for start in range(0, len(data), page_bytes):
            key = blake2b(key + data[start : start + page_bytes], digest_size=16).digest()
            keys.append(key)
        return keys if len(keys) == pages else keys[:pages]


def _give_back(held: list[HeldPages]) -> None:
    """The last page goes first, so that a prefix is evicted from its end."""
    for own in held:
        own.allocator.give_back(reversed(own.pages))
