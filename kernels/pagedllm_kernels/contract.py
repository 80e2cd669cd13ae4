"""What every implementation of the kernels provides."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_HEAD_DIM = 512


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """Where the requests of one step lie, in the packed row and in the pool.

    Request `i` owns rows `query_starts[i]:query_starts[i + 1]`, at least one. They are the last of its
    `context_lengths[i]` tokens. The tensors are int32, contiguous and on the pool's device, but may be
    views at any offset into one buffer.
    """

    query_starts: Tensor  # [requests + 1]
    context_lengths: Tensor  # [requests]
    page_table: Tensor  # [requests, pages]; entries past a request's context may hold anything
    max_query_length: int  # known on the host, so that no launch waits for the device


class Kernels(Protocol):
    """One implementation. A slot that no token was written to may hold NaN, and never reaches a result."""

    __name__: str

    def new_cache(
        self,
        pages: int,
        kv_heads: int,
        page_size: int,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        """Uninitialised keys and values, each `[pages, kv_heads, page_size, dim]`.

        The strides are the implementation's own, and its other functions rely on them. `page_size` is a
        power of two, at least 16.
        """

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        """Store `key` and `value`, `[tokens, kv_heads, dim]` with any strides, in the cache's dtype.

        `slots` is int32 `[tokens]`: page * page_size + offset in the page.

        A head's value that is not finite is stored as zeros, and its key as NaN. Later tokens get NaN either
        way. But earlier ones, whose pages others may share, mask a score and only multiply a value by zero.
        """

    def paged_attention(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Causal attention of `query`, `[tokens, heads, key_dim]` with any strides, in the cache's dtype.

        Query head `h` reads KV head `h // (heads // kv_heads)`. With a `window`, a token sees itself and
        the `window - 1` before it. With a `softcap`, a scaled score `s` becomes
        `softcap * tanh(s / softcap)`. Returns contiguous `[tokens, heads, value_dim]`.
        """
