"""Recurrent states that are saved at page boundaries. Pages are of no use to a hybrid model without one.

A state's bytes lie in ordinary pages, under keys made from that of the page which ends there. So it is found, evicted
and sent to the host tier as they are. A request holds the states that it has saved, unless their pages are needed.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pagedllm.engine.pages.allocator import PageAllocator
from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.requests.request import Request
from pagedllm.step import SavedState

# An answer may end at any token, so its state is saved again and again, over the one before. That takes a copy, so
# a long answer waits for up to so many tokens.
_LONGEST_GAP = 64
_LEAST_STATES = 8  # that requests may hold, however small the pool's room for cached pages


@dataclass(eq=False, slots=True)
class _State:
    tokens: int
    pages: array[int]
    is_published: bool = False
    of_answer: bool = False  # it may be overwritten, so it is published only when the request lets go of it


class SavedStates:
    def __init__(self, allocator: PageAllocator, capacity: Capacity, keys: Callable[[Request], list[bytes]]) -> None:
        self._allocator, self._page_size, self._keys = allocator, capacity.page_size, keys
        self.suffixes = [part.to_bytes(4) for part in range(capacity.state_pages)]
        self._held: dict[Request, list[_State]] = {}
        self._count = 0  # of the states that are held
        self._in_step: set[Request] = set()  # the step that is being planned reads or writes a state of these

    def pages_of(self, request: Request) -> list[int]:
        return [page for state in self._held.get(request, ()) for page in state.pages]

    def resume(self, request: Request, pages: list[int]) -> SavedState:
        """`request` has been given a share of `pages`, and goes on from the state in them."""
        state = self._hold(request, _State(request.computed, array("i", pages), is_published=True))
        self._in_step.add(request)
        return SavedState(request.seat, state.pages)

    def plan(self, requests: Iterable[Request]) -> list[SavedState]:
        """The saves of a step that holds `requests`. They get only the pages that it has left over."""
        saves = []
        for request in [request for request in requests if not request.planned % self._page_size]:
            if self._keys(request) and (state := self._next_state(request)) is not None:
                saves.append(SavedState(request.seat, state.pages))
                self._in_step.add(request)
        self._in_step.clear()
        return saves

    def publish(self, request: Request, last: bool = False) -> None:
        """Offer the states whose steps are back. That of its answer waits until the `last` time."""
        for state in self._held.get(request, ()):
            known = state.tokens <= min(request.computed, request.keeps, len(request.tokens))
            if known and not state.is_published and (last or not state.of_answer):
                key, state.is_published = self._keys(request)[state.tokens // self._page_size - 1], True
                for suffix, page in zip(self.suffixes, state.pages, strict=True):
                    self._allocator.publish(key + suffix, page)

    def release(self, request: Request) -> None:
        self.publish(request, last=True)
        self._allocator.release(reversed(self.pages_of(request)))
        self._count -= len(self._held.pop(request, ()))
        self._in_step.discard(request)

    def give_way(self, pages: int) -> bool:
        """Let go of states until so many `pages` are available, if that can help. Returns whether they are."""
        if pages > self._allocator.available + self._count * len(self.suffixes):
            return False
        while pages > self._allocator.available and self._release_oldest():
            pass
        return pages <= self._allocator.available

    def _release_oldest(self) -> bool:
        if (oldest := next((request for request in self._held if request not in self._in_step), None)) is not None:
            self.release(oldest)
        return oldest is not None

    def _hold(self, request: Request, state: _State) -> _State:
        self._held.setdefault(request, []).append(state)
        self._count += 1
        return state

    def _next_state(self, request: Request) -> _State | None:
        tokens, held = request.planned, self._held.get(request, [])
        of_answer = tokens not in request.saves_at
        if tokens > request.keeps or (of_answer and not self._is_due(request, held[-1].tokens if held else 0)):
            return None
        if of_answer and held and held[-1].of_answer:
            held[-1].tokens = tokens
            return held[-1]
        if self._allocator.available < len(self.suffixes):
            return None
        # A large batch must not grow the pool by states alone. Those of prompts serve more requests than an answer's.
        is_full = self._count >= max(_LEAST_STATES, self._allocator.cache_room // len(self.suffixes))
        if is_full and (of_answer or not self._release_oldest()):
            return None
        pages = array("i", [self._allocator.take() for _ in self.suffixes])
        return self._hold(request, _State(tokens, pages, of_answer=of_answer))

    def _is_due(self, request: Request, saved: int) -> bool:
        answered = request.planned - request.prompt_length
        if answered < 0 or request.planned < len(request.tokens) or not request.spec.max_tokens:
            return False
        is_last = request.planned + self._page_size > request.last_position
        return is_last or request.planned - saved >= min(_LONGEST_GAP, answered // 4)
