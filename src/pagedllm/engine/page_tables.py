"""Which seat and pages each request holds.

The scheduler speaks only of tokens. A request has a page in each of its tables for every `page_size` of them, and
`Request.pages` holds those place by place, with `HOLE` where a window has passed.
"""

import operator
from array import array

from pagedllm.engine.allocator import PageAllocator
from pagedllm.engine.capacity import UNBOUNDED, Capacity
from pagedllm.engine.prefix_cache import extend_keys
from pagedllm.engine.request import Request
from pagedllm.step import BLANK, Changes, Parcel, Seating, Transfer

HOLE = -1


class PageTables:
    def __init__(self, capacity: Capacity, prefix_caching: bool, initial_pages: int = 0) -> None:
        self.allocator = PageAllocator(capacity.pages, initial_pages)
        self.page_size = capacity.page_size
        self._capacity = capacity
        self._windows = capacity.paging.windows
        self._rope = capacity.paging.rope
        self.is_stateful = capacity.paging.state_tokens > 0
        self.width = len(self._windows)  # the pages of one place
        self._suffixes = [bytes([table]) if table else b"" for table in range(self.width)]
        # Pages are of no use without the state that went with them, and no state is kept for the middle of a text.
        self._prefix_caching = prefix_caching and not self.is_stateful
        self._changes = Changes(0)
        self.has_unchecked_pages = False  # cached, though the weights may have been edited while they were computed
        self._seats = 0
        self._free_seats: list[int] = []

    def prepare(self, request: Request) -> None:
        """For a request that holds no pages: settle which frequencies its tokens are to have."""
        if (rope := self._rope) is not None and rope.restarts:
            if not rope.stretch(request.first_pass) and len(request.tokens) > rope.threshold:
                request.first_pass = len(request.tokens)
                request.page_keys.clear()
            request.restart_at = UNBOUNDED if rope.stretch(request.first_pass) else rope.threshold

    def find_prefix(self, request: Request) -> tuple[list[int], bytes | None]:
        """The cached pages that `request` can start from, and the key of the next that it could use."""
        keys = self._keys(request)[: request.reusable_tokens // self.page_size]
        pages: list[int] = []
        gaps = [-1] * self.width  # each table's last place that is not cached
        usable, windows = 0, self._windows_of(request)
        for place, key in enumerate(keys):
            for table, suffix in enumerate(self._suffixes):
                page = self.allocator.cache.find(key + suffix)
                pages.append(HOLE if page is None else page)
                if page is None:
                    gaps[table] = place
            if max(gaps) < 0:
                usable = place + 1
            elif any(gap >= 0 and window is None for gap, window in zip(gaps, windows, strict=True)):
                break
            elif all(map(operator.lt, gaps, self._firsts(request, (place + 1) * self.page_size))):
                usable = place + 1
        return self._needed(request, pages, usable * self.page_size), keys[usable] if usable < len(keys) else None

    def key_in_progress(self, request: Request) -> bytes | None:
        """The key of the next full page that `request` will publish, if its tokens are known."""
        index = request.computed // self.page_size
        return (
            request.page_keys[index] if index < min(len(request.page_keys), request.keeps // self.page_size) else None
        )

    def open(self, request: Request, prefix: list[int]) -> bool:
        """Start `request` on `prefix`, if all the tokens that it has so far would fit."""
        held = [page for page in prefix if page != HOLE]
        revived = sum(1 for page in held if not self.allocator.holders(page))
        if not (self._has_seat() and self._fits(request, len(held) - revived)):
            return False
        self.allocator.share(held)
        self._seat(request, prefix, len(prefix) // self.width * self.page_size, BLANK)
        if (carried := request.spec.source.carried) is not None:
            self.reserve(request, carried.end)
            request.computed = request.planned = carried.end
            self._changes.imports.append(Transfer(carried, request.pages[:], request.seat))
        return True

    def fork(self, request: Request, parent: Request, tokens: int, last_heir: bool) -> bool:
        """Start `request` on the first `tokens` of `parent`, if all its own fit. The last heir closes `parent`."""
        if not self._can_inherit(request, parent, tokens) or not (last_heir or self._has_seat()):
            return False
        pages = self._needed(request, parent.pages.tolist(), tokens)
        # A page that is part full is about to be written to, so nobody else may read it.
        last = range(len(pages) - self.width, len(pages)) if tokens % self.page_size else ()
        copied = [index for index in last if not (last_heir and self.allocator.is_private(pages[index]))]
        shared = [page for index, page in enumerate(pages) if page != HOLE and index not in copied]
        if not self._fits(request, len(shared)):
            return False
        self.allocator.share(shared)
        for index in copied:
            source, pages[index] = pages[index], self.allocator.take()
            self._changes.copies.append((source, pages[index]))
        state = parent.seat
        if last_heir:
            self.close(parent)
        self._seat(request, pages, tokens, state)
        return True

    def mark(self, request: Request) -> None:
        """Tell the runner which tokens a seated request has, where it has not drawn them one by one."""
        if (marks := request.marks()) is not None:
            self._changes.marks[request.seat] = marks

    def export(self, request: Request) -> None:
        """Have the runner copy out all that `request` has computed, before anything can overwrite it."""
        carried, end = request.spec.source.carried, len(request.tokens) - (request.generated > 0)
        request.found.past = parcel = Parcel(0 if carried is None else carried.end, end)
        self._changes.exports.append(Transfer(parcel, request.pages[:], request.seat))

    @property
    def has_exports(self) -> bool:
        return bool(self._changes.exports)

    def take_changes(self) -> Changes:
        """What the runner has yet to hear."""
        changes, self._changes = self._changes, Changes(0)
        changes.pool_pages = self.allocator.total
        if self.is_stateful:
            changes.state_slots = min(1 << max(self._seats - 1, 0).bit_length(), self._capacity.seats)
        return changes

    def room(self, request: Request) -> int:
        """How many tokens its tables reach to."""
        return len(request.pages) // self.width * self.page_size

    def reserve(self, request: Request, tokens: int) -> bool:
        """Give `request` room for its first `tokens`, if the pool has it."""
        missing = -(-tokens // self.page_size) - len(request.pages) // self.width
        if missing > 0:
            if missing * self.width > self.allocator.available:
                return False
            for _ in range(missing):
                self.add_place(request)
        return True

    def add_place(self, request: Request) -> None:
        """The pool must have a page for each table."""
        for _ in self._windows:
            page = self.allocator.take()
            self._changes.pages.extend((request.seat, len(request.pages), page))
            request.pages.append(page)

    def publish(self, request: Request, start: int) -> None:
        """Offer the pages that the tokens computed from `start` on have filled, and let go of those passed."""
        first, end = start // self.page_size, min(request.computed, request.keeps) // self.page_size
        if first < end:
            self.has_unchecked_pages |= request.keeps < UNBOUNDED
            for place, key in enumerate(self._keys(request)[first:end], first):
                for index, suffix in enumerate(self._suffixes, place * self.width):
                    self.allocator.cache.add(key + suffix, request.pages[index])
        if self._windows[-1] is not None:
            for table, needed in enumerate(self._firsts(request, request.computed - request.kept_behind)):
                passed = []
                for index in range((needed - 1) * self.width + table, -1, -self.width):
                    if request.pages[index] == HOLE:
                        break
                    passed.append(request.pages[index])
                    request.pages[index] = HOLE
                self.allocator.release(reversed(passed))

    def close(self, request: Request) -> None:
        # Last page first, so that it is evicted first: a page is of no use without those before it.
        self.allocator.release(page for page in reversed(request.pages) if page != HOLE)
        del request.pages[:]
        if request.seat >= 0:
            self._free_seats.append(request.seat)
        request.seat = -1
        request.computed = request.planned = request.coasts_until = 0

    def _seat(self, request: Request, pages: list[int], tokens: int, state: int) -> None:
        if not self._free_seats:
            self._free_seats.append(self._seats)
            self._seats += 1
        request.seat, request.pages = self._free_seats.pop(), array("i", pages)
        request.computed = request.planned = tokens
        spec, source = request.spec, request.spec.source
        seating = Seating(
            request.seat,
            spec.sampling,
            spec.seed,
            request.prompt_length,
            request.first_pass,
            spec.min_tokens if spec.stop_tokens else 0,
            spec.is_biased,
            source.columns.shift,
            source.adapter.number,
            spec.wants.drawn_logits,
        )
        self._changes.seatings.append(seating)
        self.mark(request)
        if self.is_stateful and state != request.seat:
            self._changes.states[request.seat] = state
        for index, page in enumerate(pages):
            if page != HOLE:
                self._changes.pages.extend((request.seat, index, page))

    def _has_seat(self) -> bool:
        return bool(self._free_seats) or self._seats < self._capacity.seats

    def _fits(self, request: Request, held: int) -> bool:
        beyond = UNBOUNDED if request.spec.wants.past else request.spec.source.columns.widest
        return self._capacity.pages_for(len(request.tokens), beyond) - held <= self.allocator.available

    def _can_inherit(self, request: Request, parent: Request, tokens: int) -> bool:
        if self.is_stateful and tokens != parent.computed:
            return False
        firsts = (first * self.width + table for table, first in enumerate(self._firsts(request, tokens)))
        return self._stretch(request) == self._stretch(parent) and all(parent.pages[index] != HOLE for index in firsts)

    def _windows_of(self, request: Request) -> tuple[int | None, ...]:
        return (None,) * self.width if request.spec.wants.past else self._windows

    def _firsts(self, request: Request, tokens: int) -> list[int]:
        """Each table's first place that is needed to go on after `tokens`."""
        windows = self._windows_of(request)
        return [0 if window is None else max(0, tokens - window) // self.page_size for window in windows]

    def _needed(self, request: Request, pages: list[int], tokens: int) -> list[int]:
        needed = pages[: -(-tokens // self.page_size) * self.width]
        for table, first in enumerate(self._firsts(request, tokens)):
            needed[table : first * self.width : self.width] = [HOLE] * first
        return needed

    def _stretch(self, request: Request) -> int:
        return 0 if self._rope is None else int(self._rope.stretch(request.first_pass))

    def _keys(self, request: Request) -> list[bytes]:
        source = request.spec.source
        if self._prefix_caching and source.carried is None:
            salt = (
                b"" if request.page_keys else repr((self._stretch(request), source.adapter.key, source.salt)).encode()
            )
            extend_keys(request.page_keys, request.tokens, source.columns, salt, self.page_size)
        return request.page_keys
