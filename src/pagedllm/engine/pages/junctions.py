"""Choosing where in a prompt to save the recurrent state: at the *junctions*, where other prompts part from it.

A chunk has to end there, so each costs the request a step.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable

from pagedllm.engine.requests.request import Request

_MOST_FOLLOWERS = 64  # waiting requests that a starting one is compared with
# A long prompt may be a context and then a question, which has at most so many tokens.
_QUESTION_TOKENS = (64, 1024)


class Junctions:
    def __init__(self, page_size: int, keys: Callable[[Request], list[bytes]]) -> None:
        self._page_size, self._keys = page_size, keys
        self._leaders: dict[Request, None] = {}  # those that are computing their prompts

    def choose(self, request: Request, known: int, waiting: Iterable[Request]) -> None:
        """For a request that has just started. An earlier one had the same `known` first tokens."""
        if not self._keys(request):
            return
        self._leaders[request] = None
        others = (other for other in waiting if other.seat < 0 and not other.continues)
        for junction in {self._shared(request, other) for other in itertools.islice(others, _MOST_FOLLOWERS)}:
            self._add(request, junction)
        self._add(request, known)
        last = self._boundary(request, request.reusable_tokens)
        for question in _QUESTION_TOKENS:
            guess = last - question
            if guess - request.planned >= 2 * question and not any(guess <= each < last for each in request.saves_at):
                self._add(request, guess)
        self._add(request, last)

    def awaits(self, request: Request, cached: int) -> bool:
        """Whether a running request will save a state that takes `request` past its `cached` tokens."""
        for leader in self._leaders:
            if (junction := self._shared(leader, request)) > max(cached, leader.computed):
                self._add(leader, junction)
                if junction in leader.saves_at:
                    return True
        return False

    def discard(self, request: Request) -> None:
        self._leaders.pop(request, None)

    def _add(self, request: Request, tokens: int) -> None:
        if (tokens := self._boundary(request, tokens)) > request.planned:
            request.saves_at = tuple(sorted({*request.saves_at, tokens}))

    def _shared(self, leader: Request, follower: Request) -> int:
        ours, theirs = self._keys(leader), self._keys(follower)
        first = leader.computed // self._page_size
        places = min(len(ours), len(theirs), leader.prompt_length // self._page_size)
        if first >= places or ours[first] != theirs[first]:
            return 0
        same = bisect.bisect(range(places), False, first, key=lambda place: ours[place] != theirs[place])
        return self._boundary(leader, min(same * self._page_size, follower.reusable_tokens))

    def _boundary(self, request: Request, tokens: int) -> int:
        """The last place up to `tokens` where its state can be saved."""
        tokens = min(tokens, request.keeps) // self._page_size * self._page_size
        for span in sorted(request.spec.source.columns.spans, reverse=True):
            if span.start < tokens < span.end:
                tokens = span.start // self._page_size * self._page_size
        return tokens
