"""Allocating and writing pages."""

import torch
from torch import Tensor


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
    broken = ~value.isfinite().all(-1, keepdim=True)
    key_cache[pages, :, offsets] = key.masked_fill(broken, torch.nan)
    value_cache[pages, :, offsets] = value.masked_fill(broken, 0)
