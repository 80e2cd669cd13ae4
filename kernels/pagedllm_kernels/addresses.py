"""Tensors that can be replaced under a CUDA graph, as a cache is when the pool grows.

A graph repeats the pointers that its launches were given. So a kernel is given a *cell*, a number on the device that
holds the tensor's address, and reads that when it runs.
"""

import torch
from torch import Tensor

_CELL = "_pagedllm_cell"


def cell_of(tensor: Tensor) -> Tensor:
    """An int64 scalar. It belongs to this very object, and not to other views of its memory."""
    if _CELL not in vars(tensor):
        take_over(torch.empty((), dtype=torch.int64, device=tensor.device), tensor)
    cell: Tensor = vars(tensor)[_CELL]
    return cell


def take_over(cell: Tensor, tensor: Tensor) -> None:
    """From now on, launches that were recorded with `cell` use `tensor`. Only its first dimension may differ."""
    vars(tensor)[_CELL] = cell.fill_(tensor.data_ptr())
