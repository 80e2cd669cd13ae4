"""Addressing `[tokens, heads, dim]` inputs, whose strides change with the number of tokens.

Triton vectorises a load only if it knows that the strides are aligned. It learns that by compiling anew
for each pattern of values, which would stall a run. So strides are passed unspecialised, in multiples of
a constant unit that gives the alignment instead.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

# Elements in the widest load, 16 bytes, at half precision.
_MAX_UNIT = 8


def strides_in_units(tensor: Tensor) -> tuple[int, int, int, int]:
    """The token and head strides in units, the last stride in elements, and the unit."""
    token_stride, head_stride, dim_stride = tensor.stride()
    # A stride that follows the token count is a multiple of the head size, so it leaves the unit alone.
    unit = math.gcd(_MAX_UNIT, tensor.shape[2], token_stride, head_stride)
    return token_stride // unit, head_stride // unit, dim_stride, unit


@triton.jit
def head_offsets(
    tokens: tl.tensor, heads: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    """Where each pair of token and head starts, in elements."""
    return (tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride) * UNIT
