"""Allocating and writing pages.

A page of keys is stored transposed, so that one vector holds one dimension of many tokens and scores need
no sum across lanes. A row of values is padded to whole vectors.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.cpu.simd import ELEMENTS, INT32, LANES, advance, pointer
from pagedllm_kernels.cpu.threads import claim, compile_kernel, launch

_TASK_TOKENS = 16


def new_cache(
    pages: int,
    kv_heads: int,
    page_size: int,
    key_dim: int,
    value_dim: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    padded = -(-value_dim // LANES) * LANES
    return (
        torch.empty(pages, kv_heads, key_dim, page_size, dtype=dtype, device=device).transpose(2, 3),
        torch.empty(pages, kv_heads, page_size, padded, dtype=dtype, device=device)[..., :value_dim],
    )


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tokens = key.shape[0]
    launch(
        _kernel(key_cache.dtype),
        torch.get_num_threads() if tokens > _TASK_TOKENS else 1,
        key.data_ptr(),
        value.data_ptr(),
        key_cache.data_ptr(),
        value_cache.data_ptr(),
        slots.data_ptr(),
        tokens,
        *value_cache.shape[1:],
        key.shape[2],
        value_cache.stride(2),
        *key.stride(),
        *value.stride(),
    )


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def write_kv(args: Any) -> None:
        key, value = pointer(args[1], element), pointer(args[2], element)
        key_cache, value_cache = pointer(args[3], element), pointer(args[4], element)
        slots, tokens = pointer(args[5], INT32), args[6]
        kv_heads, page_size, value_dim, key_dim, value_row = args[7], args[8], args[9], args[10], args[11]
        key_strides, value_strides = (args[12], args[13], args[14]), (args[15], args[16], args[17])
        first = claim(args) * _TASK_TOKENS
        while first < tokens:
            for token in range(first, min(first + _TASK_TOKENS, tokens)):
                page, offset = slots[token] // page_size, slots[token] % page_size
                for head in range(kv_heads):
                    source = advance(key, token * key_strides[0] + head * key_strides[1])
                    target = advance(key_cache, (page * kv_heads + head) * key_dim * page_size + offset)
                    for index in range(key_dim):
                        target[index * page_size] = source[index * key_strides[2]]
                    source = advance(value, token * value_strides[0] + head * value_strides[1])
                    target = advance(value_cache, ((page * kv_heads + head) * page_size + offset) * value_row)
                    for index in range(value_dim):
                        target[index] = source[index * value_strides[2]]
            first = claim(args) * _TASK_TOKENS

    return compile_kernel(write_kv, dtype)
