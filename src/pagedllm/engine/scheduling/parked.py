"""Requests that have ended, but hold pages for their heirs: the next step of a caller's own decoding loop."""

from collections.abc import Iterator

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.request import Request

_STALLED_STEPS = 100  # a caller that has missed so many is not about to come back for its parked requests


class Parked:
    def __init__(self, tables: PageTables, counters: Counters) -> None:
        self._tables = tables
        self._counters = counters
        self._since: dict[Request, int] = {}  # a count of steps, oldest first

    def __len__(self) -> int:
        return len(self._since)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._since)

    def __contains__(self, request: Request) -> bool:
        return request in self._since

    def add(self, request: Request) -> None:
        self._since[request] = self._counters.steps

    def release(self, request: Request) -> None:
        self._tables.close(request)
        del self._since[request]

    def preempt(self, only_stalled: bool = False) -> bool:
        """Take the pages of one whose caller has stalled, or else of the newest. Returns whether there was one."""
        if not self._since:
            return False
        oldest, since = next(iter(self._since.items()))
        stalled = self._counters.steps - since >= _STALLED_STEPS
        if only_stalled and not stalled:
            return False
        self.release(oldest if stalled else next(reversed(self._since)))
        self._counters.preemptions += 1
        return True
