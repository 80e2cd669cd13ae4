"""Guessing that an answer goes on as it, or its prompt, did the last time that the same tokens came."""

from __future__ import annotations

from array import array
from collections.abc import Collection

from pagedllm.engine.requests.request import Request

# What is believed of a match before any was seen to hold, for each length from one token on.
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.2
_WINDOW = 16384  # tokens searched, so that a long context costs no more


class _Track:
    """One request's longest match, and how often matches of each length have told its next token."""

    def __init__(self) -> None:
        self.chances = list(_PRIORS)
        self.seen = 0  # the request's length when the match was found
        self.length = 0
        self.source = 0  # where the guess starts


class PromptLookup:
    """Every guess is checked against the token that comes, drafted or not. So backing off costs nothing."""

    kv_bytes = 0

    def __init__(self, rows: int, least_chance: float, most_tokens: int, shortest: int, longest: int) -> None:
        """A step has `rows` nearly free ones, and a token is worth one if its chance is `least_chance`."""
        self._rows = rows
        self._least_chance = least_chance
        self._most_tokens = most_tokens
        self._shortest, self._longest = shortest, longest
        self._tracks: dict[Request, _Track] = {}

    def would_propose(self, running: Collection[Request]) -> bool:
        return bool(self.propose(running))

    def propose(self, running: Collection[Request]) -> dict[Request, array[int]]:
        spare = min(self._most_tokens, self._rows // max(len(running), 1) - 1)
        ready = [request for request in running if request.draft_room] if spare > 0 else []
        self._tracks = {request: self._tracks.get(request) or _Track() for request in ready}
        drafts = {}
        for request, track in self._tracks.items():
            self._follow(request.tokens, track)
            if draft := self._draft(request.tokens, track, min(spare, request.draft_room)):
                drafts[request] = draft
        return drafts

    def free(self) -> None:
        self._tracks.clear()

    def _follow(self, tokens: array[int], track: _Track) -> None:
        if track.seen == len(tokens):
            return
        for offset in range(len(tokens) - track.seen if track.length else 0):
            kind = min(track.length + offset, len(_PRIORS)) - 1
            held = tokens[track.source + offset] == tokens[track.seen + offset]
            track.chances[kind] += _LEARNING_RATE * (held - track.chances[kind])
            if not held:
                break
        start = max(0, len(tokens) - _WINDOW)
        text, size = tokens[start:].tobytes(), tokens.itemsize
        track.seen, track.length = len(tokens), 0
        end = len(text) - size
        for length in range(self._shortest, min(self._longest, len(tokens) - 1) + 1):
            suffix = text[-length * size :]
            while (found := text.rfind(suffix, 0, end)) > 0 and found % size:  # it straddles two tokens
                end = found + len(suffix) - 1
            if found < 0:
                break
            end = found + len(suffix)
            track.length, track.source = length, start + end // size

    def _draft(self, tokens: array[int], track: _Track, most: int) -> array[int]:
        draft, chance = array("i"), 1.0
        for offset in range(most if track.length else 0):
            chance *= track.chances[min(track.length + offset, len(_PRIORS)) - 1]
            if chance < self._least_chance:
                break
            source = track.source + offset
            draft.append(tokens[source] if source < len(tokens) else draft[source - len(tokens)])
        return draft
