"""The layout of a linear layer's inputs, which every matrix unit so far takes as plain rows."""

from typing import Any

from pagedllm_kernels.cpu.simd import compiled, store

BAND = 1


def whole_bands(rows: int) -> int:
    return rows


@compiled
def store_packed(start: Any, row: int, width: int, index: int, value: Any) -> None:
    store(start, row * width + index, value)
