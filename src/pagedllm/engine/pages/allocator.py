"""Reference-counted pages in a pool that grows on demand."""

from collections.abc import Iterable, Sequence

from pagedllm.engine.pages.host_tier import HostTier
from pagedllm.engine.pages.prefix_cache import PrefixCache

# Pages that are only cached are not worth more of the user's memory than this share of the limit.
_CACHE_SHARE = 10


class PageAllocator:
    """Each of the pool's pages is blank, held by requests, or idle in the prefix cache."""

    def __init__(self, limit: int, initial: int = 0, tier: HostTier | None = None) -> None:
        self.limit = limit
        self.tier = tier
        self._initial = initial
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

    @property
    def cache_room(self) -> int:
        """How many pages may be taken just for what later requests might reuse."""
        return max(self._initial, self.limit // _CACHE_SHARE)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def is_private(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self.cache

    def take(self) -> int:
        """A page to write to. `available` must be above zero."""
        if not self._blank:
            ceiling = self.cache_room if self.cache.idle else self.limit
            self._grow(min(max(1, 2 * self.total), ceiling))
        page = self._blank.pop() if self._blank else self._evict()
        self._holders[page] = 1
        return page

    def fetch(self, keys: Sequence[bytes]) -> list[int]:
        """Take a page for each of `keys`, which only the host tier has. The next step fills them before it runs."""
        assert self.tier is not None
        self.tier.hold(keys)
        pages = [self.take() for _ in keys]
        for key, page in zip(keys, pages, strict=True):
            self.tier.load(key, page)
            self.publish(key, page)
        return pages

    def publish(self, key: bytes, page: int) -> None:
        if (replaced := self.cache.add(key, page)) is not None:
            self._blank.append(replaced)
            if self.tier is not None:
                self.tier.call_off(replaced)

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
        """Empty the cache and the host tier. Pages that requests hold stay theirs."""
        self._blank += self.cache.idle
        self.cache = PrefixCache()
        if self.tier is not None:
            self.tier.clear()

    def _evict(self) -> int:
        key, page = self.cache.evict()
        if self.tier is not None:
            self.tier.store(key, page)
        return page

    def _grow(self, total: int) -> None:
        self._blank.extend(reversed(range(self.total, total)))
        self._holders.extend([0] * (total - self.total))
