"""How stages find their weights and their work space."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pagedllm_kernels.cpu.launches import Argument
from pagedllm_kernels.cpu.packing import whole_bands

Place = Callable[[Tensor], Argument]  # a weight's address


class Space(Protocol):
    def __call__(self, floats_per_row: int, fixed: int = 0, /) -> Argument:
        """Uninitialised work space for `whole_bands(rows)` rows and `fixed` floats more, aligned to 64 bytes."""


class OneCall:
    """For stages that run once. It keeps their memory alive, even if another thread replaces a weight meanwhile."""

    def __init__(self, rows: int) -> None:
        self._rows = whole_bands(rows)
        self._held: list[Tensor] = []

    def place(self, tensor: Tensor) -> int:
        self._held.append(alias := tensor.data)
        return alias.data_ptr()

    def space(self, floats_per_row: int, fixed: int = 0) -> int:
        self._held.append(memory := torch.empty(self._rows * floats_per_row + fixed, dtype=torch.float32, device="cpu"))
        return memory.data_ptr()
