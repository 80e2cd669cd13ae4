"""All between the projections and attention, in one launch: the norm of each head, RoPE, and the KV write."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.addresses import cell_of
from pagedllm_kernels.contract import FP8, DecoderLayer, Rotation
from pagedllm_kernels.gpu.cache import all_finite, pool_rows
from pagedllm_kernels.gpu.cells import element_of, follow
from pagedllm_kernels.gpu.fp8 import store_cached
from pagedllm_kernels.gpu.matmul import load_sum
from pagedllm_kernels.gpu.norm import NO_NORM, load_factors
from pagedllm_kernels.gpu.tiles import padded, tiles_in

# In each half of the heads, one 16-byte access for each of 64 threads, at half precision.
_ELEMENTS_PER_PROGRAM = 1024


def rotate_and_write(
    states: Sequence[Tensor], layer: DecoderLayer, rotation: Rotation, cache: tuple[Tensor, Tensor], slots: Tensor
) -> Tensor:
    """`states` are query, key and value, each `[splits, tokens, columns]`. Returns `[tokens, heads, head_dim]`."""
    splits, tokens, columns = states[0].shape
    _, kv_heads, page_size, dim = cache[0].shape
    heads, width = columns // dim, padded(dim)
    tile = _ELEMENTS_PER_PROGRAM // width
    output = (layer.query.weight if cache[0].dtype == FP8 else cache[0]).new_empty(tokens, heads, dim)
    with torch.cuda.device_of(output):
        _rope_kernel[(tiles_in(tokens * heads, tile) + tiles_in(tokens * kv_heads, tile),)](
            *states,
            splits,
            tokens,
            *(layer.query_norm or NO_NORM),
            *(layer.key_norm or NO_NORM),
            rotation.cos.contiguous(),
            rotation.sin.contiguous(),
            output,
            *map(cell_of, cache),
            slots,
            CACHED=element_of(cache[0]),
            HEADS=heads,
            KV_HEADS=kv_heads,
            PAGE_SIZE=page_size,
            DIM=dim,
            WIDTH=width,
            TILE=tile,
            num_warps=2,
            enable_fp_fusion=False,  # so that all rows of a tile round alike
        )
    return output


@triton.jit(do_not_specialize=["splits", "tokens", "slots"])
def _rope_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    splits: tl.tensor,
    tokens: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    query_offset: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    key_offset: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    key_cell: tl.tensor,
    value_cell: tl.tensor,
    slots: tl.tensor,
    CACHED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row is one head of one token. A program takes `TILE` rows: of the query, or of the key and value."""
    query_tiles = tl.cdiv(tokens * HEADS, TILE)
    lanes, dims = tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH // 2)[None, :]
    if tl.program_id(0) < query_tiles:
        rows = tl.program_id(0) * TILE + lanes
        offsets, live = rows.to(tl.int64) * DIM + dims, (rows < tokens * HEADS) & (dims < DIM // 2)
        low, high = _load_halves(query + offsets, live, splits, tokens.to(tl.int64) * HEADS * DIM, DIM)
        turns = rows // HEADS * DIM + dims
        low, high = _rotate(low, high, query_weight, query_eps, query_offset, cos + turns, sin + turns, dims, live, DIM)
        _store_halves(output + offsets, live, low, high, DIM)
    else:
        key_cache, value_cache = follow(key_cell, CACHED), follow(value_cell, CACHED)
        rows = (tl.program_id(0) - query_tiles) * TILE + lanes
        slot = tl.load(slots + rows // KV_HEADS, mask=rows < tokens * KV_HEADS, other=-1)
        offsets, live = rows.to(tl.int64) * DIM + dims, (rows < tokens * KV_HEADS) & (dims < DIM // 2)
        stride = tokens.to(tl.int64) * KV_HEADS * DIM
        low, high = _load_halves(key + offsets, live, splits, stride, DIM)
        value_low, value_high = _load_halves(value + offsets, live, splits, stride, DIM)
        turns = rows // KV_HEADS * DIM + dims
        low, high = _rotate(low, high, key_weight, key_eps, key_offset, cos + turns, sin + turns, dims, live, DIM)
        finite = all_finite(value_low, value_cache) & all_finite(value_high, value_cache)
        low, high = tl.where(finite, low, float("nan")), tl.where(finite, high, float("nan"))
        value_low, value_high = tl.where(finite, value_low, 0.0), tl.where(finite, value_high, 0.0)
        places, kept = pool_rows(slot, rows % KV_HEADS, KV_HEADS, PAGE_SIZE) * DIM + dims, live & (slot >= 0)
        _store_halves(key_cache + places, kept, low, high, DIM)
        _store_halves(value_cache + places, kept, value_low, value_high, DIM)


@triton.jit
def _load_halves(
    pointers: tl.tensor, live: tl.tensor, splits: tl.tensor, stride: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return load_sum(pointers, live, splits, stride), load_sum(pointers + DIM // 2, live, splits, stride)


@triton.jit
def _store_halves(pointers: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor, DIM: tl.constexpr) -> None:
    store_cached(pointers, low, live)
    store_cached(pointers + DIM // 2, high, live)


@triton.jit
def _rotate(
    low: tl.tensor,
    high: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dims: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The halves of some heads, after their norm, if there is a `weight`, and RoPE."""
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= scale * load_factors(weight, offset, dims, dims < DIM // 2)
        high *= scale * load_factors(weight + DIM // 2, offset, dims, dims < DIM // 2)
    cos_low = tl.load(cos, mask=live, other=0.0).to(tl.float32)
    sin_low = tl.load(sin, mask=live, other=0.0).to(tl.float32)
    cos_high = tl.load(cos + DIM // 2, mask=live, other=0.0).to(tl.float32)
    sin_high = tl.load(sin + DIM // 2, mask=live, other=0.0).to(tl.float32)
    return low * cos_low - high * sin_low, high * cos_high + low * sin_high
