"""Allocating and writing pages."""

import torch
from torch import Tensor

from pagedllm_kernels.contract import FP8


def new_cache(
    pages: int, kv_heads: int, page_size: int, key_dim: int, value_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(pages, kv_heads, page_size, key_dim, dtype=dtype, device=device),
        torch.empty(pages, kv_heads, page_size, value_dim, dtype=dtype, device=device),
    )


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    page_size = key_cache.shape[2]
    key, value, slots = (tensor[slots >= 0] for tensor in (key, value, slots))
    pages, offsets = slots.long() // page_size, slots.long() % page_size
    if key_cache.dtype == FP8:
        key, value = (part.where(part.isfinite(), torch.nan).clamp(-448, 448) for part in (key, value))
    else:
        value = value.to(value_cache.dtype)  # it may overflow here
    broken = ~value.isfinite().all(-1, keepdim=True)
    key_cache[pages, :, offsets] = key.masked_fill(broken, torch.nan).to(key_cache.dtype)
    value_cache[pages, :, offsets] = value.masked_fill(broken, 0).to(value_cache.dtype)
