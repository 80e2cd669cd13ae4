"""Reaching a tensor through its cell, which `addresses.py` explains."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import FP8

# Triton knows e4m3fn only on chips that convert it themselves, so kernels take it as bytes.
_ELEMENTS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, FP8: tl.uint8}


def element_of(cache: Tensor) -> tl.dtype:
    return _ELEMENTS[cache.dtype]


@triton.jit
def follow(cell: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """A pointer to the tensor's start. Without the hint, it would be read an element at a time."""
    return tl.multiple_of(tl.load(cell).to(tl.pointer_type(element)), 16)
