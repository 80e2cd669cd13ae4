"""Which seat and pages each request holds.

The scheduler speaks only of tokens. A request has a page in each of its tables for every `page_size` of them, and
`Request.pages` holds those place by place, with `HOLE` where a window has passed.
"""

import itertools
import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pagedllm.engine.pages.allocator import PageAllocator
from pagedllm.engine.pages.capacity import UNBOUNDED, Capacity
from pagedllm.engine.pages.host_tier import HostTier
from pagedllm.engine.pages.junctions import Junctions
from pagedllm.engine.pages.page_keys import PageKeys
from pagedllm.engine.pages.saved_states import SavedStates
from pagedllm.engine.requests.request import Request
from pagedllm.step import BLANK, Changes, Parcel, SavedState, Seating, Transfer

HOLE = -1
_AWAY = -2  # a page that only the host tier has
# Beside running requests, a step brings back the pages of so many steps' tokens at most. A copy is far quicker than
# computing them, so it then takes no longer than a step with a prompt in it.
_FETCHED_STEPS = 4


class Prefix(NamedTuple):
    """The cached pages that a request can start from."""

    tokens: int
    pages: list[int]  # as in `Request.pages`, and then those of the recurrent state, if there is one
    away: dict[int, bytes]  # by place in `pages`, the keys of those that only the host tier has
    known: int  # the tokens that have pages, with a state or without


class PageTables:
    def __init__(
        self, capacity: Capacity, prefix_caching: bool, initial_pages: int = 0, tier: HostTier | None = None
    ) -> None:
        self.allocator = PageAllocator(capacity.pages, initial_pages, tier)
        self.page_size = capacity.page_size
        self._capacity = capacity
        self._windows = capacity.paging.windows
        self._rope = capacity.paging.rope
        self.is_stateful = capacity.paging.state_tokens > 0
        self.width = len(self._windows)  # the pages of one place
        self._suffixes = [bytes([table]) if table else b"" for table in range(self.width)]
        keys = PageKeys(capacity, prefix_caching)
        self._keys, self._stretch = keys.of, keys.stretch
        self.states = SavedStates(self.allocator, capacity, keys.of)
        self._junctions = Junctions(self.page_size, keys.of)
        self._most_fetched = -(-_FETCHED_STEPS * capacity.step_tokens // self.page_size) * self.width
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

    def find_prefix(self, request: Request) -> tuple[Prefix, bytes | None]:
        """What `request` can start from, and the key of the next page that it could use."""
        keys = self._keys(request)[: request.reusable_tokens // self.page_size]
        pages, ends = self._find_pages(request, keys)
        known, state = ends[-1], []
        if self.is_stateful:
            has_room = self._pages_for(request) + self._capacity.state_pages <= self.allocator.limit
            ends = [next((end for end in reversed(ends) if end and has_room and self._has_state(keys[end - 1])), 0)]
            state = [keys[ends[-1] - 1] + suffix for suffix in self.states.suffixes if ends[-1]]
        pages = self._needed(request, pages, tokens := ends[-1] * self.page_size)
        away = {n: keys[n // self.width] + self._suffixes[n % self.width] for n, at in enumerate(pages) if at == _AWAY}
        for key in state:
            if (page := self._find(key)) == _AWAY:
                away[len(pages)] = key
            pages.append(page)
        next_key = keys[known] if known < len(keys) and not self.is_stateful else None
        return Prefix(tokens, pages, away, known * self.page_size), next_key

    def defers(self, request: Request, prefix: Prefix) -> bool:
        """Whether `request` should let others run for a step first.

        One of them may be about to save a state for it. Or its pages are too many to bring back from the host tier
        in one step, and then some of them come now.
        """
        if self._junctions.awaits(request, prefix.tokens):
            return True
        if (tier := self.allocator.tier) is None or len(prefix.away) <= (room := self._most_fetched - tier.arriving):
            return False
        if room <= 0:
            return bool(prefix.away)
        # Where the others evict them as fast as they come, they have to come at once.
        if len(prefix.away) >= request.awaited_pages or not self._claim(request, prefix):
            return False
        request.awaited_pages = len(prefix.away)
        self._release(self._fetch(prefix, room))
        return True

    def key_in_progress(self, request: Request) -> bytes | None:
        """The key of the next full page that `request` will publish, if its tokens are known."""
        index = request.computed // self.page_size
        return (
            request.page_keys[index] if index < min(len(request.page_keys), request.keeps // self.page_size) else None
        )

    def open(self, request: Request, prefix: Prefix, waiting: Iterable[Request] = ()) -> bool:
        """Start `request` on `prefix`, if all the tokens that it has so far would fit. `waiting` may follow it."""
        if not (self._has_seat() and self._claim(request, prefix)):
            return False
        pages, own = self._fetch(prefix, UNBOUNDED), prefix.tokens // self.page_size * self.width
        self._seat(request, pages[:own], prefix.tokens, BLANK)
        if state := pages[own:]:
            self._changes.imports.append(self.states.resume(request, state))
        if self.is_stateful:
            self._junctions.choose(request, prefix.known, waiting)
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

    def plan_saves(self, *requests: Iterable[Request]) -> Sequence[SavedState]:
        """The last part of planning a step that holds `requests`."""
        return self.states.plan(itertools.chain(*requests)) if self.is_stateful else ()

    def take_changes(self) -> Changes:
        """What the runner has yet to hear."""
        changes, self._changes = self._changes, Changes(0)
        changes.pool_pages = self.allocator.total
        if self.allocator.tier is not None:
            self.allocator.tier.add_to(changes)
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
            if not self._make_room(missing * self.width):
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
        kept = request.computed if request.computed < request.keeps else request.keeps
        first, end = start // self.page_size, kept // self.page_size
        if first < end:
            self.has_unchecked_pages |= request.keeps < UNBOUNDED
            index = first * self.width
            for key in self._keys(request)[first:end]:
                for suffix in self._suffixes:
                    self.allocator.publish(key + suffix, request.pages[index])
                    index += 1
        if self.is_stateful:
            self.states.publish(request)
            if request.computed >= request.prompt_length:
                self._junctions.discard(request)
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
        if self.is_stateful:
            self.states.release(request)
            self._junctions.discard(request)
        self._release(request.pages)
        del request.pages[:]
        if request.seat >= 0:
            self._free_seats.append(request.seat)
        request.seat, request.saves_at, request.awaited_pages = -1, (), UNBOUNDED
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
            spec.min_tokens if spec.early_bans else 0,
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

    def _find(self, key: bytes) -> int:
        if (page := self.allocator.cache.find(key)) is not None:
            return page
        return _AWAY if self.allocator.tier is not None and key in self.allocator.tier else HOLE

    def _find_pages(self, request: Request, keys: list[bytes]) -> tuple[list[int], list[int]]:
        """Those of `keys`, and each count of places after which every table has the pages that it needs."""
        pages, ends = [], [0]
        gaps = [-1] * self.width  # each table's last place that is not cached
        windows = self._windows_of(request)
        for place, key in enumerate(keys):
            for table, suffix in enumerate(self._suffixes):
                pages.append(page := self._find(key + suffix))
                if page == HOLE:
                    gaps[table] = place
            if max(gaps) < 0:
                ends.append(place + 1)
            elif any(gap >= 0 and window is None for gap, window in zip(gaps, windows, strict=True)):
                break
            elif all(map(operator.lt, gaps, self._firsts(request, (place + 1) * self.page_size))):
                ends.append(place + 1)
        return pages, ends

    def _has_state(self, key: bytes) -> bool:
        return all(self._find(key + suffix) != HOLE for suffix in self.states.suffixes)

    def _claim(self, request: Request, prefix: Prefix) -> bool:
        """Take a share of those of its pages that the pool has, if the others and the rest of `request` fit."""
        self.allocator.share(held := [page for page in prefix.pages if page >= 0])
        if not (fits := self._fits(request, len(held) - self._capacity.state_pages * (prefix.tokens > 0))):
            self._release(held)
        return fits

    def _fetch(self, prefix: Prefix, most: int) -> list[int]:
        """Its pages, with so many of them brought back from the host tier."""
        pages = prefix.pages[:]
        if places := list(prefix.away)[:most]:
            for place, page in zip(places, self.allocator.fetch([prefix.away[n] for n in places]), strict=True):
                pages[place] = page
        return pages

    def _release(self, pages: Sequence[int]) -> None:
        # Last page first, so that it is evicted first: a page is of no use without those before it.
        self.allocator.release(page for page in reversed(pages) if page >= 0)

    def _make_room(self, pages: int) -> bool:
        return pages <= self.allocator.available or self.states.give_way(pages)

    def _fits(self, request: Request, held: int) -> bool:
        return self._make_room(self._pages_for(request) - held)

    def _pages_for(self, request: Request) -> int:
        beyond = UNBOUNDED if request.spec.wants.past else request.spec.source.columns.widest
        return self._capacity.pages_for(len(request.tokens), beyond)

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
