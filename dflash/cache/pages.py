"""Who holds which page of a pool. This is the host's side: no tensors."""

SCRATCH_PAGE = 0  # what every unset table entry points to; never a request's


class PageAllocator:
    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self._returned: list[int] = []
        self._untouched = SCRATCH_PAGE + 1  # pages from here on were never used, and on a CPU cost no memory yet

    @property
    def free(self) -> int:
        return len(self._returned) + self.capacity + 1 - self._untouched

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise RuntimeError(f"{count} pages were asked for, and {self.free} are free")
        pages = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        first, self._untouched = self._untouched, self._untouched + count - len(pages)
        return pages + list(range(first, self._untouched))

    def give_back(self, pages: list[int]) -> None:
        self._returned.extend(pages)
