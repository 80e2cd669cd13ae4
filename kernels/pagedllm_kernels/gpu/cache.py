"""Writing keys and values into their pages, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.addresses import cell_of
from pagedllm_kernels.gpu.cells import element_of, follow
from pagedllm_kernels.gpu.fp8 import store_cached
from pagedllm_kernels.gpu.strides import head_offsets, strides_in_units
from pagedllm_kernels.gpu.tiles import padded

# Of keys, and again of values: two 16-byte accesses for each of 128 threads, at half precision.
_ELEMENTS_PER_PROGRAM = 2048


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    tokens, kv_heads, key_dim = key.shape
    _, _, page_size, value_dim = value_cache.shape
    width = padded(max(key_dim, value_dim))
    rows = _ELEMENTS_PER_PROGRAM // width
    with torch.cuda.device_of(key_cache):
        _write_kv_kernel[((tokens * kv_heads + rows - 1) // rows,)](
            key,
            *strides_in_units(key),
            value,
            *strides_in_units(value),
            cell_of(key_cache),
            cell_of(value_cache),
            slots,
            tokens,
            CACHED=element_of(key_cache),
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            ROWS=rows,
            WIDTH=width,
            enable_fp_fusion=True,
        )


@triton.jit(
    do_not_specialize=[
        "key_token_stride",
        "key_head_stride",
        "value_token_stride",
        "value_head_stride",
        "slots",
        "token_count",
    ]
)
def _write_kv_kernel(
    key: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_dim_stride: tl.tensor,
    KEY_UNIT: tl.constexpr,
    value: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_dim_stride: tl.tensor,
    VALUE_UNIT: tl.constexpr,
    key_cell: tl.tensor,
    value_cell: tl.tensor,
    slots: tl.tensor,
    token_count: tl.tensor,
    CACHED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row is one head of one token. Each program copies `ROWS` of them."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, heads = rows // KV_HEADS, rows % KV_HEADS
    dims = tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + tokens, mask=tokens < token_count, other=-1)

    key += head_offsets(tokens, heads, key_token_stride, key_head_stride, KEY_UNIT)
    value += head_offsets(tokens, heads, value_token_stride, value_head_stride, VALUE_UNIT)
    keys = tl.load(key + dims * key_dim_stride, mask=(slot >= 0) & (dims < KEY_DIM)).to(tl.float32)
    values = tl.load(value + dims * value_dim_stride, mask=(slot >= 0) & (dims < VALUE_DIM)).to(tl.float32)
    store_heads(
        key_cell, keys, dims, KEY_DIM, value_cell, values, dims, VALUE_DIM, slot, heads, KV_HEADS, PAGE_SIZE, CACHED
    )


@triton.jit
def store_heads(
    key_cell: tl.tensor,
    keys: tl.tensor,
    key_dims: tl.tensor,
    KEY_DIM: tl.constexpr,
    value_cell: tl.tensor,
    values: tl.tensor,
    value_dims: tl.tensor,
    VALUE_DIM: tl.constexpr,
    slots: tl.tensor,
    heads: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHED: tl.constexpr,
) -> None:
    """As `write_kv`, from fp32 tiles whose last axis runs along a head."""
    key_cache, value_cache = follow(key_cell, CACHED), follow(value_cell, CACHED)
    live = (slots >= 0) & (heads < KV_HEADS)
    places = ((slots // PAGE_SIZE).to(tl.int64) * KV_HEADS + heads) * PAGE_SIZE + slots % PAGE_SIZE
    stored = tl.where(value_dims < VALUE_DIM, values, 0.0)
    if tl.uint8 != CACHED:  # only fp8 cannot overflow
        stored = stored.to(CACHED).to(tl.float32)
    finite = tl.min((tl.abs(stored) < float("inf")).to(tl.int32), -1, keep_dims=True) > 0
    keys, values = tl.where(finite, keys, float("nan")), tl.where(finite, values, 0.0)
    store_cached(key_cache + places * KEY_DIM + key_dims, keys, live & (key_dims < KEY_DIM))
    store_cached(value_cache + places * VALUE_DIM + value_dims, values, live & (value_dims < VALUE_DIM))
