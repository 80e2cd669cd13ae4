"""Allocating and writing pages.

A page of keys is stored transposed, so that one vector holds one dimension of many tokens and scores need
no sum across lanes. A row of values is padded to whole vectors.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.cpu.launches import Argument, Op, launch
from pagedllm_kernels.cpu.simd import ELEMENTS, FP32, INT32, LANES, advance, parts, pointer, read, write
from pagedllm_kernels.cpu.threads import claim, compile_kernel

# A task takes one head of so many tokens, which in a prompt fill whole cache lines of keys.
_TASK_TOKENS = 16
_NAN = np.float32("nan")


class Shape(NamedTuple):
    """Of one layer's attention and cache."""

    heads: int
    key_dim: int
    kv_heads: int
    page_size: int
    value_dim: int
    dtype: torch.dtype

    @classmethod
    def of(cls, heads: int, key_cache: Tensor, value_cache: Tensor) -> "Shape":
        _, kv_heads, page_size, value_dim = value_cache.shape
        return cls(heads, key_cache.shape[3], kv_heads, page_size, value_dim, value_cache.dtype)

    @property
    def value_row(self) -> int:
        return _padded(self.value_dim)


def _padded(value_dim: int) -> int:
    return -(-value_dim // LANES) * LANES


def new_cache(
    pages: int, kv_heads: int, page_size: int, key_dim: int, value_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(pages, kv_heads, key_dim, page_size, dtype=dtype, device=device).transpose(2, 3),
        torch.empty(pages, kv_heads, page_size, _padded(value_dim), dtype=dtype, device=device)[..., :value_dim],
    )


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tensors = (key.float().contiguous(), value.float().contiguous(), key_cache, value_cache, slots)
    shape = Shape.of(key.shape[1], key_cache, value_cache)
    launch(write_kv_op([tensor.data_ptr() for tensor in tensors], len(key), shape))


def write_kv_op(tensors: list[Argument], tokens: Argument, shape: Shape) -> Op:
    """`tensors` are those of `write_kv`, with the keys and values in contiguous fp32."""
    return Op(_kernel(shape.dtype), (*tensors, tokens, *shape[1:5], shape.value_row))


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def write_kv(args: Any) -> None:
        key, value = pointer(args[1], FP32), pointer(args[2], FP32)
        key_cache, value_cache = pointer(args[3], element), pointer(args[4], element)
        slots, tokens = pointer(args[5], INT32), args[6]
        key_dim, kv_heads, page_size, value_dim, value_row = args[7], args[8], args[9], args[10], args[11]
        task = claim(args)
        while task < parts(tokens, _TASK_TOKENS) * kv_heads:
            first, head = task // kv_heads * _TASK_TOKENS, task % kv_heads
            for token in range(first, min(first + _TASK_TOKENS, tokens)):
                if slots[token] < 0:
                    continue
                page, offset, row = slots[token] // page_size, slots[token] % page_size, token * kv_heads + head
                target = advance(value_cache, ((page * kv_heads + head) * page_size + offset) * value_row)
                finite = True
                for index in range(value_dim):
                    write(target, index, value[row * value_dim + index])
                    finite &= abs(read(target, index)) < math.inf
                for index in range(0 if finite else value_dim):
                    write(target, index, 0)
                target = advance(key_cache, (page * kv_heads + head) * key_dim * page_size + offset)
                for index in range(key_dim):
                    write(target, index * page_size, key[row * key_dim + index] if finite else _NAN)
            task = claim(args)

    return compile_kernel(write_kv, dtype)
