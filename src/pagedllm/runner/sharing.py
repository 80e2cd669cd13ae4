"""Finding the requests of a step whose contexts start with the same pages, so that those are read once."""

from typing import NamedTuple

import numpy as np

# A shorter prefix, or one that saves fewer reads, does not pay for a pass of its own.
_LEAST_TOKENS = 128
_LEAST_SAVED_TOKENS = 512
MOST_GROUPS = 16


class Group(NamedTuple):
    members: np.ndarray  # places in the step
    pages: int

    @property
    def saved(self) -> int:
        return (len(self.members) - 1) * self.pages


class GroupFinder:
    """Remembers its last answer, which holds for as long as the same requests run."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._least_pages = -(-_LEAST_TOKENS // page_size)
        self._asked: bytes | None = None
        self._groups: list[Group] = []

    def forget(self) -> None:
        """A seat has changed hands."""
        self._asked = None

    def find(self, table: np.ndarray, seats: np.ndarray, past: np.ndarray) -> list[Group]:
        """Among requests that have computed `past` tokens before this step. Zero leaves one out."""
        full = past // self._page_size
        candidates = np.flatnonzero(full >= self._least_pages)
        if (asked := candidates.tobytes() + seats[candidates].tobytes()) != self._asked:
            found = self._split(table, seats, full, candidates, self._least_pages)
            found = [group for group in found if group.saved * self._page_size >= _LEAST_SAVED_TOKENS]
            self._asked, self._groups = asked, sorted(found, key=lambda group: -group.saved)[:MOST_GROUPS]
        return self._groups

    def _split(
        self, table: np.ndarray, seats: np.ndarray, full: np.ndarray, members: np.ndarray, depth: int, levels: int = 4
    ) -> list[Group]:
        """The groups among `members` that share `depth` pages or more: each whole, or in parts if that saves more."""
        members = members[full[members] >= depth]
        if len(members) < 2 or not levels:
            return []
        # Requests that hold the same page have the same tokens up to its end, whichever pages those lie in.
        last = table[seats[members], depth - 1]
        pages, counts = np.unique(last, return_counts=True)
        groups = []
        for page in pages[counts > 1]:
            group = members[last == page]
            rows = table[seats[group], depth - 1 : full[group].min()]
            whole = Group(group, depth + int(np.flatnonzero((rows == rows[0]).all(0))[-1]))
            parts = self._split(table, seats, full, group, whole.pages + self._least_pages, levels - 1)
            groups += parts if sum(part.saved for part in parts) > whole.saved else [whole]
        return groups
