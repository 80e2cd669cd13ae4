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
from pagedllm_kernels.cpu.narrowing import store_rounded
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT32,
    INT64,
    LANES,
    advance,
    compiled,
    lane,
    load,
    parts,
    pointer,
    read,
    scratch,
    splat,
    total,
    write,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import transpose_tile

# A task takes one head of so many tokens, which in a prompt fill whole cache lines of keys.
_TASK_TOKENS = 16
_TURNED = LANES * LANES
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
            token, head = task // kv_heads * _TASK_TOKENS, task % kv_heads
            end = min(token + _TASK_TOKENS, tokens)
            while token < end:
                slot, row = slots[token], token * kv_heads + head
                page, offset = slot // page_size * kv_heads + head, slot & (page_size - 1)
                # In a prompt, a vector's worth of tokens lie side by side in a page.
                count = LANES if token + LANES <= end and offset + LANES <= page_size else 1
                for later in range(1, count):
                    count = count if slots[token + later] == slot + later else 1
                token += count
                if slot < 0:
                    continue
                keys = advance(key_cache, page * key_dim * page_size + offset)
                _write_keys(advance(key, row * key_dim), kv_heads * key_dim, keys, page_size, count, key_dim, element)
                for later in range(count):
                    values = advance(value_cache, (page * page_size + offset + later) * value_row)
                    if not _write_value(advance(value, (row + later * kv_heads) * value_dim), values, value_dim):
                        for index in range(key_dim):
                            write(keys, index * page_size + later, _NAN)
            task = claim(args)

    return compile_kernel(write_kv, dtype)


@compiled
def _write_keys(source: Any, stride: int, target: Any, page_size: int, count: int, dim: int, element: Any) -> None:
    """Of one token, or of `LANES` of them."""
    turned, rows, rounded = scratch(_TURNED, FP32), scratch(LANES, INT64), scratch(LANES, element)
    for token in range(LANES):
        rows[token] = token * stride
    for first in range(0, dim - LANES + 1, LANES):
        if count == 1:
            store_rounded(rounded, 0, load(source, first))
            for index in range(LANES):
                target[(first + index) * page_size] = rounded[index]
        else:
            transpose_tile(advance(source, first), rows, turned, LANES)
            for index in range(LANES):
                store_rounded(target, (first + index) * page_size, load(turned, index * LANES))
    for index in range(dim & -LANES, dim):
        for token in range(count):
            write(target, index * page_size + token, source[token * stride + index])


@compiled
def _write_value(source: Any, target: Any, dim: int) -> bool:
    """Whether it is finite as it is stored. If not, it becomes zeros."""
    # Zero times a number is zero only if that is finite.
    zeros = splat(0)
    for index in range(0, dim - LANES + 1, LANES):
        store_rounded(target, index, load(source, index))
        zeros = zeros + load(target, index) * splat(0)
    finite: bool = lane(total(zeros), 0) == 0
    for index in range(dim & -LANES, dim):
        write(target, index, source[index])
        finite &= abs(read(target, index)) < math.inf
    for index in range(0 if finite else dim):
        write(target, index, 0)
    return finite
