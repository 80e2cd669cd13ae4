"""How stages find their weights and their work space."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from pagedllm_kernels.contract import DTYPES
from pagedllm_kernels.cpu.launches import Argument
from pagedllm_kernels.cpu.simd import ELEMENTS, compiled, pointer, read

Place = Callable[[Tensor], Argument]  # a weight's address
_FP32, _FP16, _BF16 = (ELEMENTS[dtype] for dtype in DTYPES)


class Space(Protocol):
    def __call__(self, floats_per_row: int, fixed: int = 0, /) -> Argument:
        """Uninitialised work space for each row, and `fixed` floats more, aligned to 64 bytes."""


class OneCall:
    """For stages that run once. It keeps their memory alive, even if another thread replaces a weight meanwhile."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._held: list[Tensor] = []

    def place(self, tensor: Tensor) -> int:
        self._held.append(alias := tensor.data)
        return alias.data_ptr()

    def space(self, floats_per_row: int, fixed: int = 0) -> int:
        self._held.append(memory := torch.empty(self._rows * floats_per_row + fixed, dtype=torch.float32, device="cpu"))
        return memory.data_ptr()


def typed(tensor: Tensor | None, place: Place) -> tuple[Argument, int]:
    """For `read_any`. A small tensor is not worth a kernel for each dtype."""
    return (0, 0) if tensor is None else (place(tensor), DTYPES.index(tensor.dtype))


@compiled
def read_any(address: int, dtype: int, index: int) -> Any:
    if dtype == 0:
        return read(pointer(address, _FP32), index)
    return read(pointer(address, _FP16), index) if dtype == 1 else read(pointer(address, _BF16), index)
