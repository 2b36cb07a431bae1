"""The page allocator: who holds which page of a pool, and which prefixes the idle ones cache.

This is the host's side, with no tensors. In the pool of recurrent states, a "page" is one whole state.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile

SCRATCH_PAGE = 0  # what every unset table entry points to; never a request's
MARKS = 8  # the snapshots of its recurrent state that a request can have on order


class PageAllocator:
    """A page with a key is never written again, and any number of requests may hold it. When none does, it counts as
    free, but it can be found by its key until `take` needs it."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self._returned: list[int] = []
        self._untouched = SCRATCH_PAGE + 1  # pages from here on were never used, and on a CPU cost no memory yet
        self._holders: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the first is evicted first

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders)

    @property
    def evictable(self) -> int:
        return len(self._idle)

    def take(self, count: int) -> list[int]:
        """Allocates pages to write to, and evicts cached prefixes if it must."""
        if count > self.free:
            raise RuntimeError(f"{count} pages were asked for, and {self.free} are free")
        pages = [self._next() for _ in range(count)]
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def _next(self) -> int:
        if not self._returned:
            if self._untouched <= self.capacity:
                self._untouched += 1
                return self._untouched - 1
            self.forget(self._keys[next(iter(self._idle))])
        return self._returned.pop()

    def give_back(self, pages: Iterable[int], evict_first: bool = False) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
                self._idle.move_to_end(page, last=not evict_first)
            else:
                self._returned.append(page)

    def publish(self, page: int, key: bytes) -> bool:
        """Gives a held page its key, unless a page with the same content has it."""
        if key in self._pages:
            return False
        self._pages[key], self._keys[page] = page, key
        return True

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def count_cached(self, keys: list[bytes]) -> int:
        """Counts the keys before the first that no page has."""
        return len(list(takewhile(self._pages.__contains__, keys)))

    def share(self, keys: list[bytes]) -> list[int]:
        """Holds the pages with these keys, to read them."""
        pages = [self._pages[key] for key in keys]
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def is_writable(self, page: int) -> bool:
        return self._holders.get(page) == 1 and page not in self._keys

    def check_invariants(self, held: Counter[int]) -> None:
        """`held` counts the requests that hold each page."""
        assert held == self._holders, "a page's reference count is wrong"
        assert sorted([*held, *self._idle, *self._returned]) == list(range(1, self._untouched)), "a page is lost"
        assert {page: key for key, page in self._pages.items()} == self._keys, "a key leads to another's page"
        assert self._idle.keys() <= self._keys.keys(), "an idle page has no key"

    def forget(self, key: bytes) -> None:
        page = self._pages.pop(key, None)
        if page is not None:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._returned.append(page)
