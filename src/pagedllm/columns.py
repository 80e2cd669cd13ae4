"""A prompt's per-token inputs other than its tokens. All of it is plain data.

Scheduling, packing and page keys treat them alike, whatever their names. `models/columns.py` says what each name means.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


class Span(NamedTuple):
    """Tokens that all see each other, as those of one image do in Gemma 3. No chunk ends inside one."""

    start: int
    end: int
    in_full_layers: bool = True
    in_windowed_layers: bool = True


@dataclass(frozen=True)
class Columns:
    # Tensors with a row for each token of `start:end`. The model makes its own for the other tokens.
    inputs: Mapping[str, Any] = field(default_factory=dict)
    start: int = 0
    end: int = 0
    # By place, a digest of all that makes a token differ from the same token in plain text. It goes into page keys.
    stamps: Mapping[int, bytes] = field(default_factory=dict)
    spans: Sequence[Span] = ()
    # By place, how far a token's position is from the one after the token before. Positions otherwise count from 0.
    jumps: Mapping[int, int] = field(default_factory=dict)

    def at(self, positions: np.ndarray) -> Columns:
        """These columns, for a prompt whose tokens have those positions."""
        jumps = np.diff(positions, prepend=-1) - 1
        places = np.flatnonzero(jumps)
        found = dict(zip(places.tolist(), jumps[places].tolist(), strict=True))
        return self if found == self.jumps else replace(self, jumps=found)

    @property
    def shift(self) -> int:
        """How far the positions of the answer are from its tokens' places."""
        return sum(self.jumps.values())

    @property
    def widest(self) -> int:
        """The most tokens that must be computed in one step."""
        return max((span.end - span.start for span in self.spans), default=0)

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk that would be `start:end` must end. Either all its tokens have inputs, or none has."""
        if start < self.start:
            return min(end, self.start)
        if start < self.end:
            return next((span.end for span in self.spans if span.start < end < span.end), min(end, self.end))
        return end

    def inputs_of(self, start: int, end: int) -> dict[str, Any]:
        rows = slice(start - self.start, end - self.start)
        return {name: column[rows] for name, column in self.inputs.items()} if self.start <= start < self.end else {}

    def spans_of(self, start: int, end: int) -> list[Span]:
        return [span for span in self.spans if span.start < end and start < span.end]

    def positions_of(self, start: int, end: int) -> array[int] | None:
        """`None` if they are all shifted as the answer's are."""
        if start >= max(self.jumps, default=0):
            return None
        steps = np.ones(end, np.int32)
        for place, jump in self.jumps.items():
            steps[place : place + 1] += jump
        return array("i", (steps.cumsum()[start:] - 1).tolist())

    def key_of(self, start: int, end: int) -> bytes:
        """Their part in the key of the page that holds those tokens. Plain text adds nothing."""
        marked = (place for place in range(start, end) if place in self.stamps or place in self.jumps)
        return b"".join(repr((place, self.stamps.get(place), self.jumps.get(place))).encode() for place in marked)


PLAIN = Columns()
