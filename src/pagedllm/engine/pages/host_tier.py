"""Which row of host memory holds each page that the pool has evicted."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from pagedllm.engine.counters import Counters
from pagedllm.step import Changes, Swap


class HostTier:
    """A page that goes back to the pool keeps its row, so evicting it again costs no copy."""

    def __init__(self, rows: int, counters: Counters) -> None:
        self._limit, self._counters = rows, counters
        self._rows: OrderedDict[bytes, int] = OrderedDict()  # by key, least recently used first
        # The next step reads these rows after it has written others, so until it is planned they are not given up.
        self._reading: dict[bytes, int] = {}
        self._exports: dict[int, int] = {}  # for the next step: the page of each row
        self._imports: dict[int, int] = {}  # and the row of each page

    def __len__(self) -> int:
        return len(self._rows) + len(self._reading)

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows or key in self._reading

    @property
    def arriving(self) -> int:
        """How many pages the next step brings back."""
        return len(self._imports)

    def store(self, key: bytes, page: int) -> None:
        """The pool is about to use `page` for something else."""
        self.call_off(page)
        if key in self._rows:
            self._rows.move_to_end(key)
        elif key not in self._reading and (self._rows or len(self) < self._limit):
            row = len(self) if len(self) < self._limit else self._rows.popitem(last=False)[1]
            self._rows[key], self._exports[row] = row, page

    def hold(self, keys: Iterable[bytes]) -> None:
        """Keep their rows for `load`."""
        self._reading.update((key, self._rows.pop(key)) for key in keys if key in self._rows)

    def load(self, key: bytes, page: int) -> None:
        self._imports[page] = self._reading[key]

    def call_off(self, page: int) -> None:
        """Nothing is to be loaded into it after all."""
        self._imports.pop(page, None)

    def clear(self) -> None:
        """Between steps, when no request waits for a page that is still to be loaded."""
        for held in (self._rows, self._reading, self._exports, self._imports):
            held.clear()

    def add_to(self, changes: Changes) -> None:
        if self._exports:
            changes.exports.append(Swap(array("i", self._exports.values()), array("i", self._exports)))
            self._counters.offloaded_pages += len(self._exports)
        if self._imports:
            # First, since a saved state is read from the pool.
            changes.imports.insert(0, Swap(array("i", self._imports), array("i", self._imports.values())))
            self._counters.reloaded_pages += len(self._imports)
        self._rows.update(reversed(self._reading.items()))  # a page is of no use without those before it
        for held in (self._reading, self._exports, self._imports):
            held.clear()
