"""Which seat and pages each request holds.

The scheduler speaks only of tokens, so layers that keep their past in another way belong behind this class.
"""

from array import array

from pagedllm.engine.allocator import PageAllocator
from pagedllm.engine.prefix_cache import extend_keys
from pagedllm.engine.request import Request
from pagedllm.step import Changes, Seating


class PageTables:
    def __init__(self, allocator: PageAllocator, page_size: int, prefix_caching: bool) -> None:
        self.allocator = allocator
        self.page_size = page_size
        self._prefix_caching = prefix_caching
        self._changes = Changes(0)
        self._seats = 0
        self._free_seats: list[int] = []

    def find_prefix(self, request: Request) -> tuple[list[int], bytes | None]:
        """The cached pages that `request` can start from, and the key of the next that it could use."""
        pages: list[int] = []
        for key in self._keys(request)[: request.reusable_tokens // self.page_size]:
            page = self.allocator.cache.find(key)
            if page is None:
                return pages, key
            pages.append(page)
        return pages, None

    def key_in_progress(self, request: Request) -> bytes | None:
        """The key of the next full page that `request` will publish, if its tokens are known."""
        index = request.computed // self.page_size
        return request.page_keys[index] if index < len(request.page_keys) else None

    def open(self, request: Request, prefix: list[int]) -> bool:
        """Start `request` on `prefix`, if all the tokens that it has so far would fit."""
        revived = sum(1 for page in prefix if not self.allocator.holders(page))
        if self._pages_for(len(request.tokens)) - len(prefix) + revived > self.allocator.available:
            return False
        self.allocator.share(prefix)
        self._seat(request, array("i", prefix), len(prefix) * self.page_size)
        return True

    def fork(self, request: Request, parent: Request, tokens: int, last_heir: bool) -> bool:
        """Start `request` on the first `tokens` of `parent`, if all its own fit. The last heir closes `parent`."""
        pages = parent.pages[: self._pages_for(tokens)]
        # A page that is part full is about to be written to, so nobody else may read it.
        copies = bool(tokens % self.page_size) and not (last_heir and self.allocator.is_private(pages[-1]))
        if self._pages_for(len(request.tokens)) - len(pages) + copies > self.allocator.available:
            return False
        self.allocator.share(pages[:-1] if copies else pages)
        if copies:
            source, pages[-1] = pages[-1], self.allocator.take()
            self._changes.copies.append((source, pages[-1]))
        if last_heir:
            self.close(parent)
        self._seat(request, pages, tokens)
        return True

    def take_changes(self) -> Changes:
        """What the runner has yet to hear."""
        changes, self._changes = self._changes, Changes(0)
        changes.pool_pages = self.allocator.total
        return changes

    def reserve(self, request: Request, tokens: int) -> bool:
        """Give `request` room for its first `tokens`, if the pool has it."""
        missing = self._pages_for(tokens) - len(request.pages)
        if missing > 0:
            if missing > self.allocator.available:
                return False
            for _ in range(missing):
                self.add_page(request)
        return True

    def add_page(self, request: Request) -> None:
        """The pool must have one."""
        page = self.allocator.take()
        self._changes.pages.extend((request.seat, len(request.pages), page))
        request.pages.append(page)

    def publish(self, request: Request, start: int) -> None:
        """Offer the pages that the tokens computed from `start` on have filled."""
        first, end = start // self.page_size, request.computed // self.page_size
        if first < end:
            keys = self._keys(request)
            for index in range(first, min(end, len(keys))):
                self.allocator.cache.add(keys[index], request.pages[index])

    def close(self, request: Request) -> None:
        # Last page first, so that it is evicted first: a page is of no use without those before it.
        self.allocator.release(reversed(request.pages))
        del request.pages[:]
        if request.seat >= 0:
            self._free_seats.append(request.seat)
        request.seat = -1
        request.computed = request.planned = request.coasts_until = 0

    def _seat(self, request: Request, pages: "array[int]", tokens: int) -> None:
        if not self._free_seats:
            self._free_seats.append(self._seats)
            self._seats += 1
        request.seat, request.pages = self._free_seats.pop(), pages
        request.computed = request.planned = tokens
        self._changes.seatings.append(Seating(request.seat, request.sampling, request.seed, request.prompt_length))
        for place, page in enumerate(pages):
            self._changes.pages.extend((request.seat, place, page))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _keys(self, request: Request) -> list[bytes]:
        if self._prefix_caching:
            extend_keys(request.page_keys, request.tokens, request.salt, self.page_size)
        return request.page_keys
