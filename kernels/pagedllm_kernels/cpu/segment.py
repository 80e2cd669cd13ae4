"""Taking a block of rows, which share a KV head, through one segment of their context.

It goes a part at a time, so the part's keys and values stay in cache for all the rows.
"""

from typing import Any, NamedTuple

from numpy import uint32

from pagedllm_kernels.contract import MAX_HEAD_DIM
from pagedllm_kernels.cpu.attention_tile import ROWS, STRIP, VECTORS, WIDTH, prefetch, tile
from pagedllm_kernels.cpu.simd import (
    FP32,
    INT64,
    LANES,
    advance,
    compiled,
    exp,
    lane_numbers,
    load,
    scratch,
    splat,
    store,
)
from pagedllm_kernels.cpu.softmax import BITS, PART, SUMS, exp2, hide, raise_peak, weigh
from pagedllm_kernels.cpu.tiles import transpose_tile

BLOCK = 48  # rows at most
# Of a block's queries. A constant saves registers, and the extra cache line keeps rows in different sets.
QUERY_STRIDE = 2 * MAX_HEAD_DIM + 16
_SCORES, _WIDE = BLOCK * PART, MAX_HEAD_DIM * WIDTH
_PART_STRIPS = PART // STRIP


class Layer(NamedTuple):
    keys: Any
    values: Any
    heads: int
    key_dim: int
    kv_heads: int
    page_size: int
    value_dim: int
    value_row: int
    record: int  # its size
    softcap: float
    slopes: Any
    has_slopes: bool
    is_narrow: bool  # its cache is not fp32
    key_rows: Any  # where each dimension lies, past a token's first
    value_columns: Any  # where each vector of the sums finds its values in a row
    wide_rows: Any  # with the next, of a panel that was copied to fp32
    wide_columns: Any


class Block(NamedTuple):
    """For each row: its place among all heads of all tokens, its position, those it sees, its query and its record.

    `firsts` and `ends` do not decrease. Queries are scaled to give bits.
    """

    places: Any
    positions: Any
    firsts: Any
    ends: Any
    queries: Any
    records: Any


class _Panel(NamedTuple):
    """Keys or values, `WIDTH` wide, as `tile` takes its `b`."""

    start: Any
    rows: Any
    columns: Any


class _Ahead(NamedTuple):
    """What a tile prefetches."""

    start: Any
    strips: Any
    step: int


@compiled
def fill_tables(layer: Layer) -> None:
    for index in range(max(layer.key_dim, layer.value_dim, PART)):
        layer.key_rows[index], layer.wide_rows[index] = index * layer.page_size, index * WIDTH
    for vector in range((layer.record - SUMS) // LANES):
        layer.value_columns[vector] = min(vector * LANES, layer.value_row - LANES)
        layer.wide_columns[vector] = vector * LANES


@compiled
def _locate(layer: Layer, pages: Any, kv_head: int, part: int, last: int, strips: Any) -> None:
    """Where each strip of a part starts, in tokens. Past the `last`, the table may hold anything: that stands in."""
    for strip in range(_PART_STRIPS):
        position = min(part + strip * STRIP, last & -STRIP)
        page = pages[uint32(position) // uint32(layer.page_size)] * layer.kv_heads + kv_head
        strips[strip] = page * layer.page_size + (position & (layer.page_size - 1))


@compiled
def fetch_keys(layer: Layer, pages: Any, kv_head: int, first: int, last: int) -> None:
    """Those of a task's first part, which no tile has fetched."""
    strips = scratch(_PART_STRIPS, INT64)
    _locate(layer, pages, kv_head, first & -PART, last, strips)
    for index in range(0, STRIP * layer.key_dim, 16):
        for strip in range(_PART_STRIPS):
            prefetch(layer.keys, strips[strip] * layer.key_dim + index)


@compiled
def attend(
    layer: Layer, block: Block, rows: int, pages: Any, kv_head: int, start: int, stop: int, latent: bool | None
) -> None:
    """Add to each row's record what it sees of `start:stop`, which lie in one segment. `start` begins a part."""
    scores, keeps, wide = scratch(_SCORES, FP32), scratch(BLOCK, FP32), scratch(_WIDE, FP32)
    strips, key_columns, value_rows = scratch(_PART_STRIPS, INT64), scratch(PART, INT64), scratch(PART, INT64)
    values_ahead, keys_ahead = scratch(_PART_STRIPS, INT64), scratch(_PART_STRIPS, INT64)
    firsts, last = block.firsts, block.ends[rows - 1] - 1
    # Several tiles of rows would each convert the same numbers.
    widens = layer.is_narrow and rows > 2 * ROWS
    # The first rows' scores fetch this part's values, and their sums fetch the next part's keys.
    value_step, key_step = STRIP * layer.value_row // layer.key_dim, STRIP * layer.key_dim // PART

    start = max(start, firsts[0] & -PART)
    _locate(layer, pages, kv_head, start, last, strips)
    for part in range(start, stop, PART):
        for strip in range(_PART_STRIPS):
            offset = strips[strip] & (layer.page_size - 1)
            values_ahead[strip] = strips[strip] * layer.value_row
            for index in range(0, STRIP, LANES):
                key_columns[(strip * STRIP + index) // LANES] = (
                    (strips[strip] - offset) * layer.key_dim + offset + index
                )
            for index in range(STRIP):
                value_rows[strip * STRIP + index] = (strips[strip] + index) * layer.value_row
        _locate(layer, pages, kv_head, part + PART, last, strips)
        for strip in range(_PART_STRIPS):
            keys_ahead[strip] = strips[strip] * layer.key_dim

        for column in range(0, PART, WIDTH):
            if firsts[0] >= part + column + WIDTH or part + column > last:
                continue
            keys = _Panel(layer.keys, layer.key_rows, advance(key_columns, column // LANES))
            ahead = _Ahead(layer.values, advance(values_ahead, column // STRIP), value_step)
            if widens:
                _score(layer, block, rows, part, column, _widen(layer, keys, layer.key_dim, wide), scores, ahead)
            else:
                _score(layer, block, rows, part, column, keys, scores, ahead)
        if latent is not None:
            _score_values(layer, block, rows, value_rows, scores, wide)
        _weigh_part(layer, block, rows, part, scores, keeps)
        for column in range(0, layer.record - SUMS, WIDTH):
            values, strip = (
                _Panel(layer.values, value_rows, advance(layer.value_columns, column // LANES)),
                column // STRIP,
            )
            ahead = _Ahead(layer.keys, advance(keys_ahead, strip % _PART_STRIPS), key_step if column < PART else 0)
            if widens:
                _add(layer, block, rows, part, column, _widen(layer, values, PART, wide), scores, keeps, ahead)
            else:
                _add(layer, block, rows, part, column, values, scores, keeps, ahead)


@compiled
def _widen(layer: Layer, panel: _Panel, depth: int, wide: Any) -> _Panel:
    for row in range(depth):
        source = advance(panel.start, panel.rows[row])
        for vector in range(VECTORS):
            store(wide, row * WIDTH + vector * LANES, load(source, panel.columns[vector]))
    return _Panel(wide, layer.wide_rows, layer.wide_columns)


@compiled
def _score(
    layer: Layer, block: Block, rows: int, part: int, column: int, keys: _Panel, scores: Any, ahead: _Ahead
) -> None:
    for top in range(0, rows, ROWS):
        count = min(ROWS, rows - top)
        if block.firsts[top] < part + column + WIDTH and part + column < block.ends[top + count - 1]:
            tile(
                count, layer.key_dim, advance(block.queries, top * QUERY_STRIDE), QUERY_STRIDE,
                keys.start, keys.rows, keys.columns, advance(scores, top * PART + column), PART, None,
                ahead.start, ahead.strips, 0 if top else ahead.step,
            )  # fmt: skip


@compiled
def _add(
    layer: Layer,
    block: Block,
    rows: int,
    part: int,
    column: int,
    values: _Panel,
    weights: Any,
    keeps: Any,
    ahead: _Ahead,
) -> None:
    for top in range(0, rows, ROWS):
        count = min(ROWS, rows - top)
        # Slots that none of these rows sees may hold NaN.
        first, end = max(block.firsts[top] - part, 0), min(block.ends[top + count - 1] - part, PART)
        if first < end:
            tile(
                count, end - first, advance(weights, top * PART + first), PART,
                values.start, advance(values.rows, first), values.columns,
                advance(block.records, top * layer.record + SUMS + column), layer.record, advance(keeps, top),
                ahead.start, ahead.strips, 0 if top else ahead.step,
            )  # fmt: skip


@compiled
def _weigh_part(layer: Layer, block: Block, rows: int, part: int, scores: Any, keeps: Any) -> None:
    """Turn scores into weights, and find what each row's sums `keep`. Unseen scores are junk, perhaps NaN."""
    for index in range(0, rows * PART if layer.softcap else 0, LANES):
        growth = exp(load(scores, index) * splat(2 / (BITS * layer.softcap)))
        store(scores, index, splat(BITS * layer.softcap) - splat(2 * BITS * layer.softcap) / (growth + splat(1)))
    for row in range(rows if layer.has_slopes else 0):
        slope = splat(layer.slopes[block.places[row] % layer.heads] * BITS)
        for index in range(0, PART, LANES):
            distances = splat(block.positions[row] - part - index) - lane_numbers()
            store(scores, row * PART + index, load(scores, row * PART + index) - slope * distances)
    for row in range(rows):
        own, first, end = advance(scores, row * PART), block.firsts[row] - part, block.ends[row] - part
        if first > 0 or end < PART:
            hide(own, first, end)
        keeps[row] = raise_peak(own, advance(block.records, row * layer.record))
    for row in range(0, rows, LANES):
        store(keeps, row, exp2(load(keeps, row)))
    for row in range(rows):
        weigh(advance(scores, row * PART), advance(block.records, row * layer.record), keeps[row])


@compiled
def _score_values(layer: Layer, block: Block, rows: int, value_rows: Any, scores: Any, turned: Any) -> None:
    """Add the latent part of the queries times a part's values, which are first turned to lie as keys do."""
    ones = scratch(ROWS, FP32)
    for row in range(ROWS):
        ones[row] = 1
    for column in range(0, PART, WIDTH):
        for token in range(0, WIDTH, LANES):
            for index in range(0, layer.value_dim, LANES):
                target = advance(turned, index * WIDTH + token)
                transpose_tile(advance(layer.values, index), advance(value_rows, column + token), target, WIDTH)
        for top in range(0, rows, ROWS):
            tile(
                min(ROWS, rows - top), layer.value_dim, advance(block.queries, top * QUERY_STRIDE + layer.key_dim),
                QUERY_STRIDE, turned, layer.wide_rows, layer.wide_columns, advance(scores, top * PART + column), PART,
                ones, turned, layer.wide_columns, 0,
            )  # fmt: skip
