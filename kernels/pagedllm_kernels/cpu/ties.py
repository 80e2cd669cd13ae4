"""Ranking equal numbers. torch's order among them follows from its sorting algorithm, so the kernel asks torch."""

import ctypes
import math
from typing import Any

import torch


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
def _rank(arguments: Any) -> None:
    """Called as a kernel is, with the addresses of the numbers and of their places, and how many each are."""
    numbers, places = ctypes.cast(arguments[0], _FLOATS), ctypes.cast(arguments[1], _FLOATS)
    row = torch.tensor(numbers[: arguments[2]], dtype=torch.float32, device="cpu")
    for rank, place in enumerate(row.nan_to_num(-math.inf, math.inf, -math.inf).topk(arguments[3]).indices.tolist()):
        places[rank] = place


_FLOATS = ctypes.POINTER(ctypes.c_float)
RANK = ctypes.cast(_rank, ctypes.c_void_p).value or 0
