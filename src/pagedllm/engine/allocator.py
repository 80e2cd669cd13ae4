"""Reference-counted pages in a pool that grows on demand."""

from collections.abc import Iterable

from pagedllm.engine.prefix_cache import PrefixCache

# Pages that are only cached are not worth more of the user's memory than this share of the limit.
_CACHE_SHARE = 10


class PageAllocator:
    """Each of the pool's pages is blank, held by requests, or idle in the prefix cache."""

    def __init__(self, limit: int, initial: int = 0) -> None:
        self.limit = limit
        self.cache = PrefixCache()
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._grow(initial)

    @property
    def total(self) -> int:
        return len(self._holders)

    @property
    def in_use(self) -> int:
        return self.total - len(self._blank) - len(self.cache.idle)

    @property
    def available(self) -> int:
        return self.limit - self.in_use

    def holders(self, page: int) -> int:
        return self._holders[page]

    def is_private(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self.cache

    def take(self) -> int:
        """A page to write to. `available` must be above zero."""
        if not self._blank:
            ceiling = self.limit // _CACHE_SHARE if self.cache.idle else self.limit
            self._grow(min(max(1, 2 * self.total), ceiling))
        page = self._blank.pop() if self._blank else self.cache.evict()
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.cache.idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self.cache:
                self.cache.idle[page] = None
            else:
                self._blank.append(page)

    def forget(self) -> None:
        """Empty the cache. Pages that requests hold stay theirs."""
        self._blank += self.cache.idle
        self.cache = PrefixCache()

    def _grow(self, total: int) -> None:
        self._blank.extend(reversed(range(self.total, total)))
        self._holders.extend([0] * (total - self.total))
