"""Paged attention for any mix of prefill and decode, in one launch.

A *row* is one query head of one token. The rows of a request that share a KV head are laid end to end,
token by token, and cut into tiles. So a group of any size fills its tiles, and its keys are read once for
all of its heads. A program takes one tile and one KV head, and walks the context with an online softmax.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch
from pagedllm_kernels.gpu.strides import head_offsets, strides_in_units
from pagedllm_kernels.gpu.tiles import padded, tiles_for

_LOG2_E = math.log2(math.e)
# Longer than any context, and far enough from the end of int32 to do sums with.
_NO_WINDOW = 1 << 30


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    tokens, heads, key_dim = query.shape
    _, kv_heads, page_size, value_dim = value_cache.shape
    requests, table_width = len(batch.table_rows), batch.page_table.shape[1]
    group = heads // kv_heads
    key_width, value_width = padded(key_dim), padded(value_dim)
    output = query.new_empty(tokens, heads, value_dim)
    # Triton launches on the current device, and a model's layers may lie on several.
    with torch.cuda.device_of(query):
        tiles = tiles_for(query.device, query.element_size(), max(key_width, value_width))
        # The host does not know each request's length, so it allows each of them one part-filled tile.
        tile_count = requests
        if batch.max_query_length * group > tiles.rows:
            tile_count += tokens * group // tiles.rows
        _attention_kernel[(tile_count * kv_heads,)](
            query,
            *strides_in_units(query),
            key_cache,
            value_cache,
            output,
            batch.query_starts,
            batch.context_lengths,
            batch.table_rows,
            batch.page_table,
            requests,
            table_width,
            min(window or _NO_WINDOW, _NO_WINDOW),
            # Scores are kept in base 2, since exp2 is the instruction that the hardware has.
            scale * _LOG2_E,
            None if softcap is None else softcap * _LOG2_E,
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE_SIZE=page_size,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            TILE_ROWS=tiles.rows,
            TILE_KEYS=tiles.keys,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,  # Triton warns that its default is about to change
        )
    return output


@triton.jit(
    do_not_specialize=[
        "token_stride",
        "head_stride",
        "query_starts",
        "context_lengths",
        "table_rows",
        "page_table",
        "requests",
        "table_width",
        "window",
    ]
)
def _attention_kernel(
    query: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    UNIT: tl.constexpr,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    requests: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    request, first_row = _find_tile(query_starts, requests, KV_HEADS, GROUP, TILE_ROWS)
    query_start = tl.load(query_starts + request)
    query_length = tl.load(query_starts + request + 1) - query_start
    past_length = tl.load(context_lengths + request) - query_length
    row_count = tl.minimum(query_length * GROUP - first_row, TILE_ROWS)
    if row_count <= 0:
        return

    # The body is compiled twice, and a program runs one copy. A decoding request takes the smallest tile
    # that tl.dot allows, even beside a long prefill, and no choice on the host causes a second compilation.
    for tall in tl.static_range(2 if TILE_ROWS > 16 else 1):
        if (row_count > 16) == tall:
            # Spare rows repeat the last one, so that only the store has to know of them.
            lanes = tl.arange(0, TILE_ROWS if tall else 16)
            rows = first_row + tl.minimum(lanes, row_count - 1)
            tokens, heads = query_start + rows // GROUP, kv_head * GROUP + rows % GROUP
            key_dims, value_dims = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
            offsets = head_offsets(tokens, heads, token_stride, head_stride, UNIT)[:, None]
            queries = tl.load(query + offsets + key_dims * dim_stride, mask=key_dims < KEY_DIM, other=0.0)
            result = _attend(
                queries,
                past_length + rows // GROUP,
                past_length + first_row // GROUP,
                past_length + (first_row + row_count - 1) // GROUP,
                key_cache + kv_head * PAGE_SIZE * KEY_DIM,
                value_cache + kv_head * PAGE_SIZE * VALUE_DIM,
                page_table + tl.load(table_rows + request) * table_width,
                window,
                scale,
                softcap,
                KV_HEADS,
                PAGE_SIZE,
                KEY_DIM,
                VALUE_DIM,
                VALUE_WIDTH,
                TILE_KEYS,
            )
            offsets = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * VALUE_DIM
            mask = (lanes < row_count)[:, None] & (value_dims < VALUE_DIM)
            tl.store(output + offsets + value_dims, result, mask=mask)


@triton.jit
def _find_tile(
    query_starts: tl.tensor, requests: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's request, and the first of that request's rows in its tile.

    Request `i` starts at tile `query_starts[i] * GROUP // TILE_ROWS + i`, which leaves room for all the
    rows before it and at most one empty tile a request.
    """
    tile_count = tl.num_programs(0) // KV_HEADS
    # Backwards, since a request's last tiles see the most keys: the longest programs should start first.
    tile = tile_count - 1 - tl.program_id(0) // KV_HEADS
    # Where every request fits in one tile, as in decode, there is nothing to search for.
    request, first_row = tile, tile * 0
    if tile_count > requests:
        # Counting takes one trip to memory for 128 requests, where a binary search would take seven.
        request = tile * 0 - 1
        for base in tl.range(0, requests, 128, num_stages=1):
            indices = base + tl.arange(0, 128)
            starts = tl.load(query_starts + indices, mask=indices < requests, other=0)
            begun = (indices < requests) & (starts * GROUP // TILE_ROWS + indices <= tile)
            request += tl.sum(begun.to(tl.int32))
        first_tile = tl.load(query_starts + request) * GROUP // TILE_ROWS + request
        first_row = (tile - first_tile) * TILE_ROWS
    return request, first_row


@triton.jit
def _attend(
    queries: tl.tensor,
    positions: tl.tensor,
    first_position: tl.tensor,
    last_position: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    pages: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:
    """Attention of `queries`, `[rows, key_width]`, at `positions`. Returns fp32 `[rows, value_width]`.

    The caches point at one KV head of page 0, and `pages` at one request's row of the page table.
    """
    key_dims, value_dims = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    # Finite, since a window can hide a whole tile from a row, and -inf less -inf is NaN.
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)
    total = tl.full([queries.shape[0]], 0, tl.float32)
    result = tl.full([queries.shape[0], VALUE_WIDTH], 0, tl.float32)

    first_key = tl.maximum(first_position - window + 1, 0)
    for start in range(first_key // TILE_KEYS * TILE_KEYS, last_position + 1, TILE_KEYS):
        columns = start + tl.arange(0, TILE_KEYS)
        live = _within(columns - first_key, last_position + 1 - first_key)
        page = tl.load(pages + columns // PAGE_SIZE, mask=live, other=0)
        pool_rows = (page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) + columns % PAGE_SIZE)[:, None]
        key_mask, value_mask = live[:, None] & (key_dims < KEY_DIM), live[:, None] & (value_dims < VALUE_DIM)
        keys = tl.load(key_cache + pool_rows * KEY_DIM + key_dims, mask=key_mask, other=0.0)
        values = tl.load(value_cache + pool_rows * VALUE_DIM + value_dims, mask=value_mask, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            scores = _soft_cap(scores, softcap)
        # Only tiles on the diagonal or at the window's edge hide anything. A branch spares the others the
        # mask, as a loop of their own would, but without draining the pipeline of loads between loops.
        if (start + TILE_KEYS - 1 > first_position) | (start <= last_position - window):
            scores = tl.where(_within(positions[:, None] - columns[None, :], window), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        peak = new_peak
    return result * (1 / total)[:, None]


@triton.jit
def _within(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`0 <= values < limit` in one comparison: read as unsigned, a negative number is a huge one."""
    return values.to(tl.uint32) < limit.to(tl.uint32)


@triton.jit
def _soft_cap(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """`softcap * tanh(scores / softcap)`. Triton's own tanh is per vendor, and its interpreter has none."""
    # Past this limit tanh is 1 in fp32, and further on exp would overflow.
    growth = tl.exp(tl.minimum(scores * (2 / softcap), 40.0))
    return softcap * (growth - 1) / (growth + 1)
