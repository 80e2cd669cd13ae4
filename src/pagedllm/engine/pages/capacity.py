"""What a pool's budget holds."""

import bisect
from dataclasses import dataclass, field

from pagedllm.errors import LimitError
from pagedllm.paging import Paging

UNBOUNDED = 2**31 - 1
# A caller's own loop may take back its last tokens, so its windows let go of so many later.
KEPT_FOR_CROPS = 32


@dataclass(frozen=True)
class Capacity:
    pages: int
    page_size: int
    step_tokens: int
    paging: Paging = field(default_factory=Paging)
    seats: int = UNBOUNDED  # for running and parked requests together

    def pages_for(self, tokens: int, beyond: int = 0) -> int:
        """The most that a request needs at once on its way to `tokens`, if it holds so many `beyond` its windows."""
        whole, ahead = -(-tokens // self.page_size), self.step_tokens + KEPT_FOR_CROPS + beyond
        return sum(
            whole if window is None else min(whole, (window + ahead) // self.page_size + 2)
            for window in self.paging.windows
        )

    @property
    def state_pages(self) -> int:
        """How many pages hold as much as a recurrent state."""
        return -(-self.paging.state_tokens // self.page_size)

    @property
    def longest(self) -> int:
        """The most tokens of a request that has the pool to itself."""
        return bisect.bisect(range(1, UNBOUNDED + 1), self.pages, key=self.pages_for)


def divide(budget: int, setting: str, page_size: int, step_tokens: int, paging: Paging, requests: int) -> Capacity:
    """Of a `budget` in pages, which `setting` would raise, recurrent states get half at most."""
    seats = UNBOUNDED
    if slot := -(-paging.state_tokens // page_size):
        seats = max(1, min(requests, budget // 2 // slot - 1))
        budget -= (seats + 1) * slot  # one more takes the rows that pad a graph
    if budget < len(paging.windows):
        raise LimitError(f"The KV pool has no room for even one request of this model. Raise {setting}.")
    return Capacity(budget, page_size, step_tokens, paging, seats)
