"""Paged attention, in which a row's bits depend on its own query and context alone.

A request's queries for one KV head form rows, one for each token and head of the group. A task takes a block of rows
through the segments of their context, which `prefixes.py` explains.

A first pass may take the rows of a group of requests through one segment of their common prefix, and leave their
records. The second merges those, and goes on with the last.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy import float32
from torch import Tensor

from pagedllm_kernels.contract import MAX_HEAD_DIM, AttentionBatch
from pagedllm_kernels.cpu.attention_tile import WIDTH
from pagedllm_kernels.cpu.cache import Shape
from pagedllm_kernels.cpu.launches import Argument, Op, launch
from pagedllm_kernels.cpu.prefixes import Plan, segment_of, segment_start
from pagedllm_kernels.cpu.segment import BLOCK, QUERY_STRIDE, Block, Layer, attend, fetch_keys, fill_tables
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
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.softmax import BITS, LOWEST_PEAK, MASS, PART, PEAK, SUMS, clear, copy, merge, record_size
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits

_QUERIES, _RECORDS = BLOCK * QUERY_STRIDE, BLOCK * record_size(MAX_HEAD_DIM)
_NO_WINDOW = 2**31


class Scoring(NamedTuple):
    """As `paged_attention` takes them, with addresses for tensors, and zero for none."""

    scale: float
    window: int | None
    softcap: float | None
    chunked: bool = False
    sinks: Argument = 0
    slopes: Argument = 0
    latent: bool = False


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    *,
    chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    queries = query.float().contiguous()
    out = queries.new_empty((*query.shape[:2], value_cache.shape[3]))
    places = (queries.data_ptr(), key_cache.data_ptr(), value_cache.data_ptr(), out.data_ptr())
    shape = Shape.of(query.shape[1], key_cache, value_cache)
    sinks_at, slopes_at = (0 if part is None else part.data_ptr() for part in (sinks, slopes))
    scoring = Scoring(scale, window, softcap, chunked, sinks_at, slopes_at, latent=query.shape[2] > shape.key_dim)
    plan = Plan(batch, len(query), shape.heads, shape.kv_heads, shape.value_row)
    first, second = attention_ops(*places, plan.arguments, shape, scoring)
    if plan.has_prefixes:
        launch(first)
    launch(second)
    return out.to(query.dtype)


def attention_ops(
    queries: Argument,
    key_cache: Argument,
    value_cache: Argument,
    out: Argument,
    plan: Sequence[Argument],
    shape: Shape,
    scoring: Scoring,
) -> list[Op]:
    """The two passes. `queries` and `out` are contiguous fp32."""
    *batch, groups, groups_under_a_window = plan
    scale, window, softcap, chunked, sinks, slopes, latent = scoring
    tensors = (queries, key_cache, value_cache, out)
    settings = (min(window or _NO_WINDOW, _NO_WINDOW), float_bits(scale), float_bits(softcap or 0.0))
    arguments = (*tensors, *batch, groups_under_a_window if window else groups, *shape[:5], shape.value_row, *settings)
    kernel = _kernel(shape.dtype, latent)
    return [Op(kernel, (*arguments, is_first, chunked, sinks, slopes)) for is_first in (True, False)]


@functools.cache
def _kernel(dtype: torch.dtype, is_latent: bool) -> Any:
    element, is_narrow = ELEMENTS[dtype], dtype != torch.float32
    # Numba leaves out the code behind a test of an argument that is None, so few models wait for it to compile.
    latent = is_latent or None

    def paged_attention(args: Any) -> None:
        queries, out = pointer(args[1], FP32), pointer(args[4], FP32)
        starts, lengths = pointer(args[5], INT32), pointer(args[6], INT32)
        table, table_rows, requests, table_width = pointer(args[7], INT32), pointer(args[8], INT32), args[9], args[10]
        left, span, most_segments = pointer(args[11], FP32), args[12], args[13]
        prefixes, members, group_starts = pointer(args[14], INT32), pointer(args[15], INT32), pointer(args[16], INT32)
        is_shared, groups = args[14] != 0, args[17]
        heads, key_dim, kv_heads, page_size, value_dim = args[18], args[19], args[20], args[21], args[22]
        value_row, window, scale, is_first = args[23], args[24], as_float(args[25]), args[27]
        chunked, sinks, has_sinks = args[28], pointer(args[29], FP32), args[29] != 0
        if is_first and not groups:
            return
        size, sharing = SUMS + parts(value_row, WIDTH) * WIDTH, heads // kv_heads
        layer = Layer(
            pointer(args[2], element), pointer(args[3], element), heads, key_dim, kv_heads, page_size, value_dim,
            value_row, size, as_float(args[26]), pointer(args[30], FP32), args[30] != 0, is_narrow,
            scratch(MAX_HEAD_DIM, INT64), scratch(MAX_HEAD_DIM, INT64), scratch(MAX_HEAD_DIM, INT64),
            scratch(MAX_HEAD_DIM, INT64),
        )  # fmt: skip
        fill_tables(layer)
        block = Block(
            scratch(BLOCK, INT64), scratch(BLOCK, INT64), scratch(BLOCK, INT64), scratch(BLOCK, INT64),
            scratch(_QUERIES, FP32), scratch(_RECORDS, FP32),
        )  # fmt: skip
        # For each row: the merger of its past segments, and where the first pass leaves its records.
        totals, homes = scratch(_RECORDS, FP32), scratch(BLOCK, INT64)

        passed, task = 0, claim(args)
        # A unit is a group in the first pass, and a request in the second.
        for unit in range(groups if is_first else requests):
            count = group_starts[unit + 1] - group_starts[unit] if is_first and is_shared else 1
            if not count:
                continue
            leader = members[group_starts[unit]] if is_first and is_shared else unit
            tokens, pages = starts[leader + 1] - starts[leader], advance(table, table_rows[leader] * table_width)
            prefix = 0  # so much is the first pass's: the whole parts that a group shares, or all of a split context
            if groups:
                prefix = prefixes[leader] & -PART if is_shared else lengths[leader]
            segments = segment_of(prefix - 1) + 1 if prefix else 0
            blocks, splits = parts(count * tokens * sharing, BLOCK), segments if is_first else 1
            while task < passed + blocks * splits * kv_heads:
                rest, kv_head = divmod(task - passed, kv_heads)
                # A prompt's last block takes longest, so it goes first.
                top, segment = (blocks - 1 - rest // splits) * BLOCK, rest % splits
                rows = min(BLOCK, count * tokens * sharing - top)
                number, head = divmod(top, sharing)
                for row in range(rows):
                    request, token = (members[group_starts[unit] + number], 0) if count > 1 else (leader, number)
                    position = block.positions[row] = lengths[request] - tokens + token
                    block.firsts[row] = max(position - position % window if chunked else position + 1 - window, 0)
                    block.ends[row] = min(position + 1, prefix) if is_first else position + 1
                    block.places[row] = (starts[request] + token) * heads + kv_head * sharing + head
                    homes[row] = ((request * span + token) * heads + kv_head * sharing + head) * most_segments * size
                    number, head = (number, head + 1) if head + 1 < sharing else (number + 1, 0)

                start, end = segment_start(segment) if is_first else prefix, block.ends[rows - 1]
                # Under a window, a first pass's segment may lie wholly in the past.
                if is_first and segment < segment_of(block.firsts[0]):
                    end = start
                if start < end:
                    fetch_keys(layer, pages, kv_head, max(start, block.firsts[0]), end - 1)
                    _gather_queries(block, rows, queries, key_dim + is_latent * value_dim, float32(scale * BITS))
                oldest = newest = segment
                if not is_first:
                    oldest, newest = segment_of(block.firsts[0]), segment_of(end - 1)
                    _begin(layer, block, rows, totals, sinks, has_sinks)
                for which in range(oldest, newest + 1):
                    # The last segment that the first pass began may have more parts than the prefix.
                    for row in range(rows):
                        if not is_first and which < segments:
                            copy(advance(left, homes[row] + which * size), advance(block.records, row * size), size)
                        else:
                            clear(advance(block.records, row * size), size)
                    first, stop = max(start, segment_start(which)), min(end, segment_start(which + 1))
                    if first < stop:
                        attend(layer, block, rows, pages, kv_head, first, stop, latent)
                    for row in range(rows):
                        if is_first:
                            copy(advance(block.records, row * size), advance(left, homes[row] + which * size), size)
                        else:
                            merge(advance(block.records, row * size), advance(totals, row * size), size)
                if not is_first:
                    _finish(layer, block, rows, totals, out)
                task = claim(args)
            passed += blocks * splits * kv_heads

    paged_attention.__name__ += "_latent" * is_latent
    return compile_kernel(paged_attention, dtype)


@compiled
def _gather_queries(block: Block, rows: int, queries: Any, dim: int, scale: float32) -> None:
    for row in range(rows):
        source, target = advance(queries, block.places[row] * dim), advance(block.queries, row * QUERY_STRIDE)
        for index in range(0, dim - LANES + 1, LANES):
            store(target, index, load(source, index) * splat(scale))
        for index in range(dim & -LANES, dim):
            target[index] = source[index] * scale


@compiled
def _begin(layer: Layer, block: Block, rows: int, totals: Any, sinks: Any, has_sinks: bool) -> None:
    for row in range(rows):
        record = advance(totals, row * layer.record)
        clear(record, layer.record)
        if has_sinks:
            store(record, PEAK, splat(max(sinks[block.places[row] % layer.heads] * BITS, LOWEST_PEAK)))
            record[MASS] = 1


@compiled
def _finish(layer: Layer, block: Block, rows: int, totals: Any, out: Any) -> None:
    for row in range(rows):
        place, record = block.places[row], advance(totals, row * layer.record)
        share = splat(1) / total(load(record, MASS))
        for index in range(0, layer.value_dim, LANES):
            # The sign of a zero is all that a weight of zero can change, and adding zero clears it.
            value = load(record, SUMS + index) * share + splat(0)
            if index + LANES <= layer.value_dim:
                store(out, place * layer.value_dim + index, value)
            else:
                for which in range(layer.value_dim - index):
                    out[place * layer.value_dim + index + which] = lane(value, which)
