"""The host tier's memory, and the copies between it and the pool. On a GPU, the host waits for none of them."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
import psutil
import torch
from torch import Tensor

from pagedllm.errors import LimitError
from pagedllm.runner.pool import Pool
from pagedllm.step import Swap

_STAGED_BYTES = 2**25  # pages pass through a buffer on the device, so that neighbouring rows take one copy


def rows_in(budget: int, page_bytes: int) -> int:
    if budget < page_bytes:
        raise LimitError(
            f"cpu_offload_kv_bytes is {budget:,}, but one page of this model takes {page_bytes:,} bytes. "
            "Raise it, or turn the host tier off with 0."
        )
    return budget // page_bytes


class HostPages:
    """Rows end to end, over slabs whose sizes are powers of two, since torch rounds pinned memory up to those."""

    def __init__(self, rows: int, row_bytes: int, pinned: bool) -> None:
        self._row_bytes, self._pinned = row_bytes, pinned
        total = rows * row_bytes
        self._sizes = [1 << bit for bit in reversed(range(total.bit_length())) if total >> bit & 1]
        self._starts = list(itertools.accumulate(self._sizes, initial=0))
        self._slabs: list[Tensor] = []

    def allocate(self) -> bool:
        """Returns whether the host has the memory. Pinning is slow, so it is not left to a step."""
        if self._starts[-1] > psutil.virtual_memory().total:
            return False
        try:
            self._allocate()
        except (RuntimeError, MemoryError):
            return False
        return True

    def free(self) -> None:
        self._slabs = []

    def store(self, pool: Pool, swap: Swap) -> None:
        self._allocate()  # after `free`
        for pages, rows in self._batches(swap):
            for host, device in self._pairs(rows, pool.read(pages)):
                host.copy_(device, non_blocking=self._pinned)

    def load(self, pool: Pool, swap: Swap) -> None:
        for pages, rows in self._batches(swap):
            staged = pool.new_rows(len(pages))
            for host, device in self._pairs(rows, staged):
                device.copy_(host, non_blocking=self._pinned)
            pool.write(pages, staged)

    def _allocate(self) -> None:
        self._slabs = self._slabs or [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned) for size in self._sizes
        ]

    def _batches(self, swap: Swap) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        pages, rows, size = np.array(swap.pages), np.array(swap.rows), max(1, _STAGED_BYTES // self._row_bytes)
        for batch in np.split(rows.argsort(), range(size, len(rows), size)):
            yield pages[batch], rows[batch]

    def _pairs(self, rows: np.ndarray, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of the slabs and of `staged` that together are `rows`, which are in order."""
        rest = staged.view(-1)
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            start, end = int(run[0]) * self._row_bytes, (int(run[-1]) + 1) * self._row_bytes
            while start < end:
                slab = bisect.bisect(self._starts, start) - 1
                piece = self._slabs[slab][start - self._starts[slab] : end - self._starts[slab]]
                yield piece, rest[: len(piece)]
                start, rest = start + len(piece), rest[len(piece) :]
