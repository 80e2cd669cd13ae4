"""Sorting a step's rows by adapter, so that each adapter's work is done for its own rows and an idle one costs nothing.

A *site* is one turn of one linear, at which each number has at most one adapter. Each number has a table, with a line
for each site. A *group* is up to `PANEL` rows with one number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pagedllm_kernels.contract import DTYPES, Adapter
from pagedllm_kernels.cpu.holding import Weights
from pagedllm_kernels.cpu.launches import Argument
from pagedllm_kernels.cpu.threads import float_bits

PANEL = 32
# A table's line. The rank is zero where the number has no adapter.
DOWN, UP, BIAS, GAINS, RANK, SCALE, BIAS_DTYPE, LINE = range(8)
# A group: its table's address, and where its rows are in the order.
TABLE, FIRST, COUNT, GROUP = range(4)


class Grouping(NamedTuple):
    """The kernels' arguments."""

    groups: Argument
    length: Argument
    order: Argument  # the rows, group by group


class Sites:
    def __init__(self, grouping: Grouping) -> None:
        """`grouping` is where the kernels will find what `group` returns."""
        self.grouping = grouping
        self._count = 0
        self._adapters: dict[int, dict[int, Adapter]] = defaultdict(dict)  # by number, and then by site
        self._tables: dict[int, _Table] = {}

    def add(self, adapters: Sequence[Adapter]) -> int:
        """A new site for these, whose numbers differ."""
        for adapter in adapters:
            self._adapters[adapter.number][self._count] = adapter
        self._count += 1
        return self._count - 1

    def close(self) -> None:
        """No more are added."""
        self._tables = {number: _Table(adapters, self._count) for number, adapters in self._adapters.items()}

    def group(self, numbers: Tensor | None, rows: int) -> tuple[object, list[int]]:
        """What keeps their memory alive, and the values of a `Grouping`."""
        if not self._tables:
            return None, [0, 0, 0]
        given = np.zeros(rows, np.int32) if numbers is None else numbers.numpy().ravel()
        order, first = given.argsort(kind="stable"), 0
        held: list[object] = [order]
        groups: list[int] = []
        for number, count in enumerate(np.bincount(given).tolist()):
            if count and number in self._tables:
                held.append(kept := self._tables[number].hold())
                for start in range(0, count, PANEL):
                    groups += kept[1].ctypes.data, first + start, min(PANEL, count - start)
            first += count
        held.append(table := np.array(groups, np.int64))
        return held, [table.ctypes.data, len(groups) // GROUP, order.ctypes.data]


class _Table:
    def __init__(self, adapters: dict[int, Adapter], sites: int) -> None:
        lines, places, tensors = np.zeros(sites * LINE, np.int64), [], []
        for site, (down, up, scale, bias, _, gains, _) in adapters.items():
            settings = len(down), float_bits(scale), 0 if bias is None else DTYPES.index(bias.dtype)
            lines[site * LINE + RANK : (site + 1) * LINE] = settings
            for field, tensor in ((DOWN, down), (UP, up), (BIAS, bias), (GAINS, gains)):
                if tensor is not None:
                    places.append(site * LINE + field)
                    tensors.append(tensor)
        self._weights, self._places = Weights(tensors), places
        self._last: tuple[list[int], np.ndarray] = [], lines
        self._pinned = self._look_up() if all(adapter.pinned for adapter in adapters.values()) else None

    def hold(self) -> tuple[object, np.ndarray]:
        """What keeps the tensors' memory alive, and the lines."""
        return self._pinned or self._look_up()

    def _look_up(self) -> tuple[object, np.ndarray]:
        held, addresses = self._weights.hold()
        known, lines = self._last
        if addresses != known:
            lines = lines.copy()  # another thread's step may be reading the old ones
            lines[self._places] = addresses
            self._last = addresses, lines
        return held, lines
