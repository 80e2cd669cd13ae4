"""Paged attention with an online softmax.

A request's queries for one KV head form rows, one for each token and head of the group. A task takes a
block of rows through the context a chunk at a time, so the chunk stays in cache for all of them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm_kernels.contract import MAX_HEAD_DIM, AttentionBatch
from pagedllm_kernels.cpu.cache import Shape
from pagedllm_kernels.cpu.program import Argument, Op, launch
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT32,
    INT64,
    LANES,
    advance,
    compiled,
    exp,
    keep_lanes,
    lane,
    largest,
    load,
    maximum,
    pointer,
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits
from pagedllm_kernels.cpu.tiles import OUTER_ROWS, OUTER_VECTORS, outer_tile

_BLOCK = 8 * OUTER_ROWS
_CHUNK = 256
_WIDTH = OUTER_VECTORS * LANES
_BLOCK_VALUES = _BLOCK * MAX_HEAD_DIM
_TILE_SCORES = OUTER_ROWS * _CHUNK
_NO_WINDOW = 2**31


class _Layer(NamedTuple):
    heads: int
    key_dim: int
    kv_heads: int
    page_size: int
    value_dim: int
    value_row: int
    window: int
    scale: float
    softcap: float


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    queries = query.float().contiguous()
    out = queries.new_empty((*query.shape[:2], value_cache.shape[3]))
    places = (queries.data_ptr(), key_cache.data_ptr(), value_cache.data_ptr(), out.data_ptr())
    shape = Shape.of(query, value_cache)
    launch(attention_op(*places, batch_arguments(batch), shape, scale, window, softcap))
    return out.to(query.dtype)


def batch_arguments(batch: AttentionBatch) -> tuple[int, ...]:
    tensors = (batch.query_starts, batch.context_lengths, batch.page_table)
    sizes = len(batch.table_rows), batch.page_table.shape[1]
    return *(tensor.data_ptr() for tensor in tensors), *sizes, batch.table_rows.data_ptr()


def attention_op(
    queries: Argument,
    key_cache: Argument,
    value_cache: Argument,
    out: Argument,
    batch: Sequence[Argument],
    shape: Shape,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Op:
    """`queries` and `out` are contiguous fp32."""
    settings = (window or _NO_WINDOW, float_bits(scale), float_bits(softcap or 0.0))
    return Op(
        _kernel(shape.dtype), (queries, key_cache, value_cache, out, *batch, *shape[:5], shape.value_row, *settings)
    )


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def paged_attention(args: Any) -> None:
        queries, out = pointer(args[1], FP32), pointer(args[4], FP32)
        keys, values = pointer(args[2], element), pointer(args[3], element)
        starts, lengths, table = pointer(args[5], INT32), pointer(args[6], INT32), pointer(args[7], INT32)
        requests, table_width, table_rows = args[8], args[9], pointer(args[10], INT32)
        layer = _Layer(
            args[11], args[12], args[13], args[14], args[15], args[16], args[17], as_float(args[18]), as_float(args[19])
        )
        task, mine = 0, claim(args)
        for request in range(requests):
            tokens = starts[request + 1] - starts[request]
            rows = tokens * (layer.heads // layer.kv_heads)
            for kv_head in range(layer.kv_heads):
                for first_row in range(0, rows, _BLOCK):
                    if task == mine:
                        _attend(
                            layer,
                            advance(queries, starts[request] * layer.heads * layer.key_dim),
                            advance(keys, kv_head * layer.page_size * layer.key_dim),
                            advance(values, kv_head * layer.page_size * layer.value_row),
                            advance(out, starts[request] * layer.heads * layer.value_dim),
                            advance(table, table_rows[request] * table_width),
                            kv_head,
                            lengths[request] - tokens,
                            first_row,
                            min(_BLOCK, rows - first_row),
                        )
                        mine = claim(args)
                    task += 1

    return compile_kernel(paged_attention, dtype)


@compiled
def _attend(
    layer: _Layer,
    queries: Any,
    keys: Any,
    values: Any,
    out: Any,
    pages: Any,
    kv_head: int,
    past: int,
    first_row: int,
    rows: int,
) -> None:
    """One block of rows of a request that had `past` tokens before this step."""
    group = layer.heads // layer.kv_heads
    sums_row = (layer.value_dim + _WIDTH - 1) // _WIDTH * _WIDTH
    scaled, sums = scratch(_BLOCK_VALUES, FP32), scratch(_BLOCK_VALUES, FP32)
    peaks, masses = scratch(_BLOCK, FP32), scratch(_BLOCK, FP32)
    places, ends = scratch(_BLOCK, INT64), scratch(_BLOCK, INT64)
    scores = scratch(_TILE_SCORES, FP32)

    for row in range(rows):
        token = (first_row + row) // group
        places[row] = token * layer.heads + kv_head * group + (first_row + row) % group
        ends[row] = past + token + 1
        # A finite start, so that a chunk wholly outside the row's window rescales by exp(0).
        peaks[row], masses[row] = -1e38, 0
        for index in range(layer.key_dim):
            scaled[row * layer.key_dim + index] = queries[places[row] * layer.key_dim + index] * layer.scale
        for index in range(0, sums_row, LANES):
            store(sums, row * sums_row + index, splat(0))

    for chunk in range(max(0, ends[0] - layer.window) // _CHUNK * _CHUNK, ends[rows - 1], _CHUNK):
        for tile in range(0, rows, OUTER_ROWS):
            count = min(OUTER_ROWS, rows - tile)
            first, end = max(chunk, ends[tile] - layer.window), min(chunk + _CHUNK, ends[tile + count - 1])
            if first >= end:
                continue
            origin = first // _WIDTH * _WIDTH
            _score(layer, count, advance(scaled, tile * layer.key_dim), keys, pages, origin, end, scores)
            for row in range(tile, tile + count):
                weights = advance(scores, (row - tile) * _CHUNK)
                seen_first, seen_end = max(0, ends[row] - layer.window) - origin, ends[row] - origin
                peak, mass = _weigh(weights, end - origin, seen_first, seen_end, peaks[row], layer.softcap)
                shrink = exp(splat(peaks[row] - peak))
                peaks[row], masses[row] = peak, masses[row] * lane(shrink, 0) + mass
                for index in range(row * sums_row, (row + 1) * sums_row, LANES):
                    store(sums, index, load(sums, index) * shrink)
            weights = advance(scores, first - origin)
            _mix(layer, count, weights, values, pages, first, end, advance(sums, tile * sums_row), sums_row)

    for row in range(rows):
        for index in range(layer.value_dim):
            out[places[row] * layer.value_dim + index] = sums[row * sums_row + index] / masses[row]


@compiled
def _score(layer: _Layer, rows: int, queries: Any, keys: Any, pages: Any, origin: int, end: int, scores: Any) -> None:
    """Scores against positions `origin:end`, in whole tiles. What lies past `end` is junk, perhaps NaN."""
    offsets = scratch(OUTER_VECTORS, INT64)
    page_elements = layer.kv_heads * layer.page_size * layer.key_dim
    for start in range(origin, end, _WIDTH):
        target = advance(scores, start - origin)
        for vector in range(OUTER_VECTORS):
            position = start + vector * LANES
            position = position if position < end else start
            offsets[vector] = pages[position // layer.page_size] * page_elements + position % layer.page_size
            for row in range(rows):
                store(target, row * _CHUNK + vector * LANES, splat(0))
        outer_tile(rows, layer.key_dim, queries, layer.key_dim, keys, offsets, layer.page_size, target, _CHUNK)


@compiled
def _weigh(scores: Any, length: int, first: int, end: int, peak: float, softcap: float) -> tuple[float, float]:
    """Turn `scores[first:end]` into weights and the rest into zeros. Returns the new peak and their sum."""
    peaks = splat(peak)
    for index in range(0, length, LANES):
        score = load(scores, index)
        if softcap:
            score = splat(softcap) - splat(2 * softcap) / (exp(score * splat(2 / softcap)) + splat(1))
        score = keep_lanes(score, first - index, end - index)
        store(scores, index, score)
        peaks = maximum(score, peaks)
    peaks = largest(peaks)
    masses = splat(0)
    for index in range(0, length, LANES):
        weights = exp(load(scores, index) - peaks)
        store(scores, index, weights)
        masses = masses + weights
    return lane(peaks, 0), lane(total(masses), 0)


@compiled
def _mix(
    layer: _Layer, rows: int, weights: Any, values: Any, pages: Any, first: int, end: int, sums: Any, sums_row: int
) -> None:
    """Add the weighted values of positions `first:end` to `sums`, reading no slot outside them."""
    offsets = scratch(OUTER_VECTORS, INT64)
    position = first
    while position < end:
        page, offset = position // layer.page_size, position % layer.page_size
        count = min(layer.page_size - offset, end - position)
        source = advance(values, (pages[page] * layer.kv_heads * layer.page_size + offset) * layer.value_row)
        factors = advance(weights, position - first)
        for column in range(0, layer.value_dim, _WIDTH):
            for vector in range(OUTER_VECTORS):
                offsets[vector] = min(column + vector * LANES, layer.value_row - LANES)
            outer_tile(rows, count, factors, _CHUNK, source, offsets, layer.value_row, advance(sums, column), sums_row)
        position += count
