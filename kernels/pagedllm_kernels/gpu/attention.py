"""Paged attention for any mix of prefill and decode, in three launches: a plan, attention itself, and a merge.

A *row* is one query head of one token. The rows of a request that share a KV head are laid end to end,
token by token, and cut into tiles. So a group of any size fills its tiles, and its keys are read once for
all of its heads. A program takes one tile and one KV head, and walks the context with an online softmax.

A context that is long for its step is cut into *parts*, each with a program of its own. A shared prefix is more
parts, whose tiles hold the rows of all its members. `plan.py` decides all this on the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.addresses import cell_of
from pagedllm_kernels.contract import AttentionBatch
from pagedllm_kernels.gpu.cells import element_of, follow
from pagedllm_kernels.gpu.fp8 import load_cached
from pagedllm_kernels.gpu.merge import merge
from pagedllm_kernels.gpu.plan import TASK_FIELDS, Demand, Plan, make_plan, prefixes_of, reach
from pagedllm_kernels.gpu.strides import head_offsets, strides_in_units
from pagedllm_kernels.gpu.tiles import chip_of, padded

# A request with more tokens in a step has tiles enough to fill a chip. It takes taller ones, and alone it is not cut.
MOST_SPLIT_TOKENS = 512
_LOG2_E = tl.constexpr(math.log2(math.e))
# Longer than any context, and far enough from the end of int32 to do sums with.
_NO_WINDOW = 1 << 30


def may_merge(batch: AttentionBatch) -> bool:
    """Whether a step that is not invariant needs the launch that merges parts."""
    return batch.table_rows.shape[0] > 1 or batch.max_query_length <= MOST_SPLIT_TOKENS


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    invariant: bool = False,
    *,
    chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    plans: dict[Demand, Plan] | None = None,
) -> Tensor:
    """If it is `invariant`, a row meets its keys in tiles at fixed positions, all in one program.

    The layers of one step may pass the same `plans`, empty at first, so that only the first of a kind makes one.
    """
    (tokens, heads, query_dim), key_dim = query.shape, key_cache.shape[3]
    _, kv_heads, page_size, value_dim = value_cache.shape
    requests, table_width = batch.table_rows.shape[0], batch.page_table.shape[1]
    group = heads // kv_heads
    key_width, value_width = padded(key_dim), padded(value_dim)
    chip = chip_of(query.device)
    size, width = query.element_size(), max(64, key_width, value_width)
    tiles = chip.attention[size][width]
    if batch.max_query_length > MOST_SPLIT_TOKENS and not invariant:
        tiles = chip.tall_attention.get((size, width), tiles)
    demand = Demand(
        group,
        tiles.rows,
        wave=max(1, 2 * chip.processors // kv_heads) if may_merge(batch) and not invariant else 0,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        chunked=chunked and window is not None,
        # A prefix's rows all stand at its last token, which would not do for a window or for slopes.
        shared=batch.shared is not None and window is None and slopes is None and not invariant,
    )
    plans = {} if plans is None else plans
    if demand not in plans:
        plans[demand] = make_plan(batch, tokens, demand)
    plan = plans[demand]

    partials = query.new_empty(plan.places, heads, value_dim, dtype=torch.float32)
    log_totals = partials.new_empty(plan.places, heads)
    output = query.new_empty(tokens, heads, value_dim)
    # Triton launches on the current device, and a model's layers may lie on several.
    with torch.cuda.device_of(query):
        _attention_kernel[(plan.tasks.shape[0] * kv_heads,)](
            query,
            *strides_in_units(query),
            cell_of(key_cache),
            cell_of(value_cache),
            output,
            partials,
            log_totals,
            plan.tasks,
            batch.query_starts,
            batch.context_lengths,
            batch.table_rows,
            batch.page_table,
            *prefixes_of(batch),
            requests,
            int(demand.shared),
            table_width,
            demand.window,
            # Scores are kept in base 2, since exp2 is the instruction that the hardware has.
            scale * _LOG2_E.value,
            None if softcap is None else softcap * _LOG2_E.value,
            sinks,
            slopes,
            CACHED=element_of(key_cache),
            CHUNKED=demand.chunked,
            LATENT=query_dim > key_dim,
            NATIVE_FP8=chip.converts_fp8,
            KV_HEADS=kv_heads,
            GROUP=group,
            PAGE_SIZE=page_size,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            TILE_ROWS=tiles.rows,
            TILE_KEYS=tiles.keys,
            TWO_HEIGHTS=tiles.rows > 16 and not invariant,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            # Left free, the compiler might fuse a product and a sum in some of a tile's rows and not in others.
            enable_fp_fusion=not invariant,
        )
        if plan.merges.shape[0]:
            merge(partials, log_totals, plan, output)
    return output


@triton.jit(
    do_not_specialize=[
        "token_stride",
        "head_stride",
        "query_starts",
        "context_lengths",
        "table_rows",
        "page_table",
        "prefix_lengths",
        "members",
        "group_starts",
        "requests",
        "shares",
        "table_width",
        "window",
        "sinks",
        "slopes",
    ]
)
def _attention_kernel(
    query: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    UNIT: tl.constexpr,
    key_cell: tl.tensor,
    value_cell: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    tasks: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_rows: tl.tensor,
    page_table: tl.tensor,
    prefix_lengths: tl.tensor,
    members: tl.tensor,
    group_starts: tl.tensor,
    requests: tl.tensor,
    shares: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    CACHED: tl.constexpr,
    CHUNKED: tl.constexpr,
    LATENT: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TWO_HEIGHTS: tl.constexpr,
) -> None:
    kv_head, task = tl.program_id(0) % KV_HEADS, tasks + tl.program_id(0) // KV_HEADS * TASK_FIELDS
    owner, first_row, part, parts = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    if owner < 0:
        return

    in_prefix = owner >= requests
    starts = tl.where(in_prefix, group_starts + (owner - requests), query_starts + owner)
    start = tl.load(starts)
    count = tl.load(starts + 1) - start
    row_count = tl.minimum(count * GROUP - first_row, TILE_ROWS)
    key_cache, value_cache = follow(key_cell, CACHED), follow(value_cell, CACHED)
    # A prefix is read through its first member's pages, as if every row were its last token.
    request = tl.load(members + start, mask=in_prefix, other=owner)
    prefix_length = tl.load(prefix_lengths + request, mask=shares > 0, other=0)
    past_length = tl.where(in_prefix, prefix_length - 1, tl.load(context_lengths + request) - count)
    advance, member_rows = tl.where(in_prefix, 0, 1), tl.where(in_prefix, count * GROUP, 0)
    first_position = past_length + first_row // GROUP * advance
    last_position = past_length + (first_row + row_count - 1) // GROUP * advance

    first_key = tl.maximum(first_position - reach(first_position, window, CHUNKED) + 1, 0)
    begin = tl.maximum(first_key // TILE_KEYS * TILE_KEYS, prefix_length * advance)
    key_tiles = tl.cdiv(last_position + 1 - begin, TILE_KEYS)
    end = tl.minimum(begin + (part + 1) * key_tiles // parts * TILE_KEYS, last_position + 1)
    begin += part * key_tiles // parts * TILE_KEYS

    # The body is compiled twice, and a program runs one copy. A decoding request takes the smallest tile
    # that tl.dot allows, even beside a long prefill, and no choice on the host causes a second compilation.
    for short in tl.static_range(2 if TWO_HEIGHTS else 1):
        if (row_count <= (16 if TWO_HEIGHTS else 0)) == short:
            # Spare rows repeat the last one, so that only the store has to know of them.
            lanes = tl.arange(0, 16 if short else TILE_ROWS)
            rows = first_row + tl.minimum(lanes, row_count - 1)
            owners = tl.load(members + start + rows // GROUP, mask=rows < member_rows, other=0)
            index, heads = rows // GROUP * advance, kv_head * GROUP + rows % GROUP
            tokens = tl.load(query_starts + owners, mask=rows < member_rows, other=start) + index
            key_dims, value_dims = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
            offsets = head_offsets(tokens, heads, token_stride, head_stride, UNIT)[:, None]
            queries = tl.load(query + offsets + key_dims * dim_stride, mask=key_dims < KEY_DIM, other=0.0)
            latents = None
            if LATENT:
                latent_offsets = offsets + (KEY_DIM + value_dims) * dim_stride
                latents = tl.load(query + latent_offsets, mask=value_dims < VALUE_DIM, other=0.0)
            result, log_total = _attend(
                queries,
                latents,
                past_length + index,
                first_position,
                last_position,
                first_key,
                begin,
                end,
                key_cache + kv_head * PAGE_SIZE * KEY_DIM,
                value_cache + kv_head * PAGE_SIZE * VALUE_DIM,
                page_table + tl.load(table_rows + request).to(tl.int64) * table_width,
                window,
                scale,
                softcap,
                None if slopes is None else tl.load(slopes + heads) * _LOG2_E,
                CHUNKED,
                NATIVE_FP8,
                KV_HEADS,
                PAGE_SIZE,
                KEY_DIM,
                VALUE_DIM,
                VALUE_WIDTH,
                TILE_KEYS,
            )
            if sinks is not None:
                # It counts in one part only: the first of the request's own.
                sink = tl.where((advance == 1) & (part == 0), tl.load(sinks + heads) * _LOG2_E, -float("inf"))
                peak = tl.maximum(log_total, sink)
                share = tl.exp2(log_total - peak)
                total = share + tl.exp2(sink - peak)
                result, log_total = result * (share / total)[:, None], peak + tl.log2(total)
            mask = (lanes < row_count)[:, None] & (value_dims < VALUE_DIM)
            # Loaded only now, since the loop has no registers to spare.
            first_place = tl.load(task + 4)
            if first_place >= 0:
                places = (first_place + rows // GROUP * parts + part) * (KV_HEADS * GROUP) + heads
                tl.store(partials + places.to(tl.int64)[:, None] * VALUE_DIM + value_dims, result, mask=mask)
                tl.store(log_totals + places, log_total, mask=lanes < row_count)
            else:
                offsets = ((start + index).to(tl.int64) * (KV_HEADS * GROUP) + heads)[:, None] * VALUE_DIM
                tl.store(output + offsets + value_dims, result, mask=mask)


@triton.jit
def _attend(
    queries: tl.tensor,
    latents: tl.tensor,
    positions: tl.tensor,
    first_position: tl.tensor,
    last_position: tl.tensor,
    first_key: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    pages: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    CHUNKED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attention of `queries`, `[rows, key_width]`, at `positions`, to the tiles of keys from `begin` to `end`.

    Returns fp32 `[rows, value_width]`, and the logarithm to base 2 of each row's total weight.
    The caches point at one KV head of page 0, and `pages` at one request's row of the page table.
    `latents`, `[rows, value_width]`, and `slopes`, `[rows]`, may be None.
    """
    key_dims, value_dims = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    # Finite, since a window can hide a whole tile from a row, and -inf less -inf is NaN.
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)
    total = tl.full([queries.shape[0]], 0, tl.float32)
    result = tl.full([queries.shape[0], VALUE_WIDTH], 0, tl.float32)

    for start in range(begin, end, TILE_KEYS):
        columns = start + tl.arange(0, TILE_KEYS)
        live = _within(columns - first_key, last_position + 1 - first_key)
        page = tl.load(pages + columns // PAGE_SIZE, mask=live, other=0)
        pool_rows = (page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) + columns % PAGE_SIZE)[:, None]
        key_mask, value_mask = live[:, None] & (key_dims < KEY_DIM), live[:, None] & (value_dims < VALUE_DIM)
        keys = load_cached(key_cache + pool_rows * KEY_DIM + key_dims, key_mask, queries.dtype, NATIVE_FP8)
        values = load_cached(value_cache + pool_rows * VALUE_DIM + value_dims, value_mask, queries.dtype, NATIVE_FP8)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if latents is not None:
            scores = tl.dot(latents, tl.trans(values), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = _soft_cap(scores, softcap)
        if slopes is not None:
            scores -= slopes[:, None] * (positions[:, None] - columns[None, :]).to(tl.float32)
        # Only tiles on the diagonal or at the window's edge hide anything. A branch spares the others the
        # mask, as a loop of their own would, but without draining the pipeline of loads between loops.
        if (start + TILE_KEYS - 1 > first_position) | (start <= last_position - reach(last_position, window, CHUNKED)):
            seen = reach(positions[:, None], window, CHUNKED)
            scores = tl.where(_within(positions[:, None] - columns[None, :], seen), scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        peak = new_peak
    # A row may see no key of this part. Its peak then gives it no weight in the merge.
    total = tl.where(total == 0, 1.0, total)
    return result * (1 / total)[:, None], peak + tl.log2(total)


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
