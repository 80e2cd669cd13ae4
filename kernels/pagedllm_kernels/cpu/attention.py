"""Paged attention with an online softmax.

A request's queries for one KV head form rows, one for each token and head of the group. A task takes a
block of rows through the context a chunk at a time, so the chunk stays in cache for all of them.

A first pass may take the rows of a group of requests through a segment of their common prefix, and leave
partial results. The second starts from those.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy import float32, uint32
from torch import Tensor

from pagedllm_kernels.contract import MAX_HEAD_DIM, AttentionBatch
from pagedllm_kernels.cpu.cache import Shape
from pagedllm_kernels.cpu.launches import PACK, STORE, Argument, Op, launch
from pagedllm_kernels.cpu.packing import store_packed
from pagedllm_kernels.cpu.prefixes import PARTIAL_EXTRA, Plan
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
    lane_numbers,
    largest,
    load,
    maximum,
    parts,
    pointer,
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits
from pagedllm_kernels.cpu.tiles import OUTER_ROWS, OUTER_VECTORS, outer_tile, transpose_tile

_BLOCK = 8 * OUTER_ROWS
_CHUNK = 256
_TWO_CHUNKS = 2 * _CHUNK
_WIDTH = OUTER_VECTORS * LANES
_BLOCK_VALUES = _BLOCK * MAX_HEAD_DIM
_TILE_SCORES = OUTER_ROWS * _CHUNK
_BLOCK_SCORES = _BLOCK * _CHUNK
_TURNED_VALUES = MAX_HEAD_DIM * _WIDTH
_NO_WINDOW = 2**31
# Finite, so that a chunk of which a row sees nothing rescales by exp(0).
_LOWEST_PEAK = -1e38


class Scoring(NamedTuple):
    """As `paged_attention` takes them, with addresses for tensors, and zero for none."""

    scale: float
    window: int | None
    softcap: float | None
    chunked: bool = False
    sinks: Argument = 0
    slopes: Argument = 0
    latent: bool = False


class _Layer(NamedTuple):
    queries: Any
    keys: Any
    values: Any
    heads: int
    query_dim: int
    key_dim: int
    kv_heads: int
    page_size: int
    value_dim: int
    value_row: int
    sums_row: int
    scale: float
    softcap: float
    slopes: Any
    has_slopes: bool


class _Block(NamedTuple):
    """For each row: its place among all heads of all tokens, its position, those it sees, and its softmax so far."""

    places: Any
    positions: Any
    firsts: Any
    ends: Any
    peaks: Any
    masses: Any
    sums: Any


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
    plan = Plan(batch, len(query), shape.heads, shape.kv_heads, shape.value_row, invariant=False)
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
    ending: int = STORE,
) -> list[Op]:
    """The two passes. `queries` and `out` are contiguous fp32."""
    *batch, groups, groups_under_a_window = plan
    scale, window, softcap, chunked, sinks, slopes, latent = scoring
    tensors = (queries, key_cache, value_cache, out)
    settings = (min(window or _NO_WINDOW, _NO_WINDOW), float_bits(scale), float_bits(softcap or 0.0), ending)
    arguments = (*tensors, *batch, groups_under_a_window if window else groups, *shape[:5], shape.value_row, *settings)
    kernel = _kernel(shape.dtype, latent)
    return [Op(kernel, (*arguments, is_first, chunked, sinks, slopes)) for is_first in (True, False)]


@functools.cache
def _kernel(dtype: torch.dtype, is_latent: bool) -> Any:
    element = ELEMENTS[dtype]
    # Numba leaves out the code behind a test of an argument that is None, so few models wait for it to compile.
    latent = is_latent or None

    def paged_attention(args: Any) -> None:
        out, starts, lengths = pointer(args[4], FP32), pointer(args[5], INT32), pointer(args[6], INT32)
        table, table_rows, requests, table_width = pointer(args[7], INT32), pointer(args[8], INT32), args[9], args[10]
        prefixes, members, group_starts = pointer(args[11], INT32), pointer(args[12], INT32), pointer(args[13], INT32)
        partials, segments, groups = pointer(args[14], FP32), args[15], args[16]
        heads, kv_heads, window, ending, is_first = args[17], args[19], args[23], args[26], args[27]
        chunked, sinks, has_sinks = args[28], pointer(args[29], FP32), args[29] != 0
        layer = _Layer(
            pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], element),
            heads, args[18] + is_latent * args[21], args[18], kv_heads, args[20], args[21], args[22],
            parts(args[21], _WIDTH) * _WIDTH,
            as_float(args[24]), as_float(args[25]), pointer(args[30], FP32), args[30] != 0,
        )  # fmt: skip
        block = _Block(
            scratch(_BLOCK, INT64), scratch(_BLOCK, INT64), scratch(_BLOCK, INT64), scratch(_BLOCK, INT64),
            scratch(_BLOCK, FP32), scratch(_BLOCK, FP32), scratch(_BLOCK_VALUES, FP32),
        )  # fmt: skip
        sharing, splits = heads // kv_heads, segments if is_first else 1

        passed, task = 0, claim(args)
        # A unit is a group in the first pass, and a request in the second.
        for unit in range(groups if is_first else requests):
            size = group_starts[unit + 1] - group_starts[unit] if is_first else 1
            if not size:
                continue
            leader = members[group_starts[unit]] if is_first else unit
            tokens, prefix = starts[leader + 1] - starts[leader], prefixes[leader] if groups else 0
            blocks = parts(size * tokens * sharing, _BLOCK)
            while task < passed + blocks * splits * kv_heads:
                rest, kv_head = divmod(task - passed, kv_heads)
                # A prompt's last block takes longest, so it goes first.
                top, segment = (blocks - 1 - rest // splits) * _BLOCK, rest % splits
                rows = min(_BLOCK, size * tokens * sharing - top)
                first, end = prefix, lengths[leader]
                if is_first:
                    origin = max(0, prefix - window) // _WIDTH * _WIDTH
                    length = parts(prefix - origin, segments * _WIDTH) * _WIDTH
                    first, end = origin + segment * length, min(origin + (segment + 1) * length, prefix)
                number, head = divmod(top, sharing)
                for row in range(rows):
                    request, token = (members[group_starts[unit] + number], 0) if size > 1 else (leader, number)
                    position = block.positions[row] = lengths[request] - tokens + token
                    oldest = position - position % window if chunked else position + 1 - window
                    block.places[row] = (starts[request] + token) * heads + kv_head * sharing + head
                    block.firsts[row], block.ends[row] = max(first, oldest), min(end, position + 1)
                    block.peaks[row], block.masses[row] = _LOWEST_PEAK, 0
                    if has_sinks and not is_first:
                        block.peaks[row], block.masses[row] = max(sinks[kv_head * sharing + head], _LOWEST_PEAK), 1
                    number, head = (number, head + 1) if head + 1 < sharing else (number + 1, 0)

                _begin(layer, block, rows, partials, segments if prefix and not is_first else 0)
                _attend(layer, block, rows, advance(table, table_rows[leader] * table_width), kv_head, latent)
                if is_first:
                    _leave(layer, block, rows, partials, segments, segment)
                else:
                    _finish(layer, block, rows, out, ending)
                task = claim(args)
            passed += blocks * splits * kv_heads

    paged_attention.__name__ += "_latent" * is_latent
    return compile_kernel(paged_attention, dtype)


@compiled
def _begin(layer: _Layer, block: _Block, rows: int, partials: Any, segments: int) -> None:
    """Start each row's sums, and add to its softmax the partial results of so many segments."""
    for row in range(rows):
        peak, mass, sums = splat(block.peaks[row]), splat(block.masses[row]), advance(block.sums, row * layer.sums_row)
        for index in range(0, layer.sums_row, LANES):
            store(sums, index, splat(0))
        for segment in range(segments):
            partial = advance(partials, (block.places[row] * segments + segment) * (layer.value_row + PARTIAL_EXTRA))
            higher = maximum(splat(partial[layer.value_row]), peak)
            shrink, share = exp(peak - higher), exp(splat(partial[layer.value_row]) - higher)
            peak, mass = higher, mass * shrink + splat(partial[layer.value_row + 1]) * share
            for index in range(0, layer.value_row, LANES):
                store(sums, index, load(sums, index) * shrink + load(partial, index) * share)
        block.peaks[row], block.masses[row] = lane(peak, 0), lane(mass, 0)


@compiled
def _leave(layer: _Layer, block: _Block, rows: int, partials: Any, segments: int, segment: int) -> None:
    for row in range(rows):
        partial = advance(partials, (block.places[row] * segments + segment) * (layer.value_row + PARTIAL_EXTRA))
        for index in range(0, layer.value_row, LANES):
            store(partial, index, load(block.sums, row * layer.sums_row + index))
        partial[layer.value_row], partial[layer.value_row + 1] = block.peaks[row], block.masses[row]


@compiled
def _finish(layer: _Layer, block: _Block, rows: int, out: Any, ending: int) -> None:
    for row in range(rows):
        place, share = block.places[row], splat(1 / block.masses[row])
        token, head = divmod(place, layer.heads)
        for index in range(0, layer.value_dim, LANES):
            value = load(block.sums, row * layer.sums_row + index) * share
            if ending == PACK:
                store_packed(out, token, layer.heads * layer.value_dim, head * layer.value_dim + index, value)
            elif index + LANES <= layer.value_dim:
                store(out, place * layer.value_dim + index, value)
            else:
                for which in range(layer.value_dim - index):
                    out[place * layer.value_dim + index + which] = lane(value, which)


@compiled
def _attend(layer: _Layer, block: _Block, rows: int, pages: Any, kv_head: int, latent: bool | None) -> None:
    """Take the rows, whose `firsts` and `ends` do not decrease, through their positions."""
    queries, scores = scratch(_BLOCK_VALUES, FP32), scratch(_TILE_SCORES, FP32)
    key_rows, key_columns = scratch(MAX_HEAD_DIM, INT64), scratch(_CHUNK, INT64)
    value_rows, value_columns = scratch(_TWO_CHUNKS, INT64), scratch(MAX_HEAD_DIM, INT64)
    key_dim, page_size, firsts, ends = layer.key_dim, layer.page_size, block.firsts, block.ends
    _gather_queries(layer, block, rows, 0, key_dim, queries)
    if latent is not None:
        latent_scores = scratch(_BLOCK_SCORES, FP32)
    for index in range(key_dim):
        key_rows[index] = index * page_size
    for vector in range(layer.sums_row // LANES):
        value_columns[vector] = min(vector * LANES, layer.value_row - LANES)

    # Then a page's keys and values have the same offsets, and a tile over one can prefetch the other.
    alike, last = key_dim == layer.value_row, ends[rows - 1] - 1

    for chunk in range(firsts[0] // _CHUNK * _CHUNK, last + 1, _CHUNK):
        # Past the end, the page table may hold anything: the last vector of keys stands in.
        more = chunk + _CHUNK <= last
        for position in range(chunk, chunk + 2 * _CHUNK if more else last + _WIDTH, LANES):
            held = min(position, last // LANES * LANES)
            page, offset = pages[uint32(held) // uint32(page_size)] * layer.kv_heads + kv_head, held & (page_size - 1)
            key_columns[(position - chunk) // LANES] = page * page_size * key_dim + offset
            for index in range(LANES):
                value_rows[position - chunk + index] = (page * page_size + offset + index) * layer.value_row
        if latent is not None:
            origin, end = max(firsts[0] - chunk, 0) // _WIDTH * _WIDTH, min(last + 1 - chunk, _CHUNK)
            _score_values(layer, block, rows, value_rows, origin, end, latent_scores)

        for tile in range(0, rows, OUTER_ROWS):
            count = min(OUTER_ROWS, rows - tile)
            first, end = max(firsts[tile] - chunk, 0), min(ends[tile + count - 1] - chunk, _CHUNK)
            if first >= end:
                continue
            # Scores come in whole tiles. Outside `first:end` they are junk, perhaps NaN.
            origin, factors = first // _WIDTH * _WIDTH, advance(queries, tile * key_dim)
            for start in range(origin, end, _WIDTH):
                outer_tile(
                    count, key_dim, factors, key_dim, layer.keys, key_rows, advance(key_columns, start // LANES),
                    advance(scores, start), _CHUNK, False, layer.values, key_rows, alike and tile == 0,
                )  # fmt: skip
            for row in range(tile, tile + count):
                weights, shift = advance(scores, (row - tile) * _CHUNK + origin), chunk + origin
                if latent is not None:
                    for index in range(0, end - origin, LANES):
                        store(weights, index, load(weights, index) + load(latent_scores, row * _CHUNK + origin + index))
                _weigh(layer, block, row, weights, shift, end - origin)
            weights, sources = advance(scores, first), advance(value_rows, first)
            for start in range(0, layer.sums_row, _WIDTH):
                outer_tile(
                    count, end - first, weights, _CHUNK, layer.values, sources, advance(value_columns, start // LANES),
                    advance(block.sums, tile * layer.sums_row + start), layer.sums_row, True,
                    layer.keys, advance(sources, _CHUNK), alike and more and tile + count == rows,
                )  # fmt: skip


@compiled
def _gather_queries(layer: _Layer, block: _Block, rows: int, first: int, dim: int, out: Any) -> None:
    """`out`, `[rows, dim]`, gets each row's query from dimension `first` on, scaled."""
    for row in range(rows):
        query = advance(layer.queries, block.places[row] * layer.query_dim + first)
        for index in range(dim):
            out[row * dim + index] = query[index] * float32(layer.scale)


@compiled
def _score_values(layer: _Layer, block: _Block, rows: int, value_rows: Any, origin: int, end: int, out: Any) -> None:
    """`out[:rows, origin:end]`, in whole tiles, gets the latent part of the queries times a chunk's values.

    They are first turned to lie as keys do, once for all the rows.
    """
    queries, turned, dim = scratch(_BLOCK_VALUES, FP32), scratch(_TURNED_VALUES, FP32), layer.value_dim
    turned_rows, turned_columns = scratch(MAX_HEAD_DIM, INT64), scratch(OUTER_VECTORS, INT64)
    _gather_queries(layer, block, rows, layer.key_dim, dim, queries)
    for index in range(dim):
        turned_rows[index] = index * _WIDTH
    for vector in range(OUTER_VECTORS):
        turned_columns[vector] = vector * LANES
    for start in range(origin, end, _WIDTH):
        for token in range(0, _WIDTH, LANES):
            for index in range(0, dim, LANES):
                target = advance(turned, index * _WIDTH + token)
                transpose_tile(advance(layer.values, index), advance(value_rows, start + token), target, _WIDTH)
        for tile in range(0, rows, OUTER_ROWS):
            outer_tile(
                min(OUTER_ROWS, rows - tile), dim, advance(queries, tile * dim), dim, turned, turned_rows,
                turned_columns, advance(out, tile * _CHUNK + start), _CHUNK, False, turned, turned_rows, False,
            )  # fmt: skip


@compiled
def _weigh(layer: _Layer, block: _Block, row: int, scores: Any, shift: int, length: int) -> None:
    """Turn the scores from position `shift` on into weights, zero where unseen, and rescale what the row has so far."""
    first, end = block.firsts[row] - shift, block.ends[row] - shift
    for index in range(0, length if layer.softcap else 0, LANES):
        growth = exp(load(scores, index) * splat(2 / layer.softcap))
        store(scores, index, splat(layer.softcap) - splat(2 * layer.softcap) / (growth + splat(1)))
    if layer.has_slopes:
        slope = splat(layer.slopes[block.places[row] % layer.heads])
        for index in range(0, length, LANES):
            distances = splat(block.positions[row] - shift - index) - lane_numbers()
            store(scores, index, load(scores, index) - slope * distances)
    before = peak = splat(block.peaks[row])
    for index in range(0, length, LANES):
        if index < first or index + LANES > end:
            store(scores, index, keep_lanes(load(scores, index), first - index, end - index))
        peak = maximum(load(scores, index), peak)
    peak, mass = largest(peak), splat(0)
    for index in range(0, length, LANES):
        weights = exp(load(scores, index) - peak)
        store(scores, index, weights)
        mass = mass + weights
    shrink = exp(before - peak)
    block.peaks[row], block.masses[row] = lane(peak, 0), block.masses[row] * lane(shrink, 0) + lane(total(mass), 0)
    for index in range(row * layer.sums_row, (row + 1) * layer.sums_row, LANES):
        store(block.sums, index, load(block.sums, index) * shrink)
