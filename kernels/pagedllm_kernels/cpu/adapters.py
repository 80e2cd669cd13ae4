"""Low-rank adapters, for each group of rows: first `x @ down.T`, and from there into the linear's result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pagedllm_kernels.contract import Adapter, Linear
from pagedllm_kernels.cpu.adapter_rows import (
    BIAS,
    BIAS_DTYPE,
    COUNT,
    DOWN,
    FIRST,
    GAINS,
    GROUP,
    LINE,
    RANK,
    SCALE,
    TABLE,
    UP,
    Sites,
)
from pagedllm_kernels.cpu.dots import dot_op
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, Space, read_any, typed
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT64,
    LANES,
    advance,
    compiled,
    fma,
    load,
    parts,
    pointer,
    read,
    scratch,
    splat,
    store,
)
from pagedllm_kernels.cpu.threads import as_float, call_kernel, claim, compile_kernel
from pagedllm_kernels.cpu.tiles import OUTER_ROWS, OUTER_VECTORS, outer_tile, prefetch, transpose_tile

_BLOCK, _RANKS = OUTER_VECTORS * LANES, 64  # so many columns and ranks of `up` are transposed at a time
_TURNED, _UPDATE = _RANKS * _BLOCK, OUTER_ROWS * _BLOCK
_SPAN = 12 * 64
_AHEAD_BYTES = 4096  # an adapter's matrices are too short for the processor to find the stream in time
_CALL = 24  # room for the arguments of `dot_op`
# Both kernels' first arguments. Each row has `_MOST_RANK` floats of `_LOW`, in which a group packs `[rows, rank]`.
_GROUPS, _LENGTH, _ORDER, _SITE, _LOW, _MOST_RANK = range(1, 7)
_X, _DEPTH, _GATHERED, _DOTS = range(7, 11)
_OUT, _COLUMNS, _BASE_BIAS, _BASE_BIAS_DTYPE = range(7, 11)


def adapter_ops(
    part: Linear, adapters: Sequence[Adapter], x: Argument, out: Argument, sites: Sites, place: Place, space: Space
) -> tuple[Op, Op]:
    """The two halves, for some of the part's adapters, which have equal dtypes and different numbers.

    Before the second, `out` must hold the product with its bias, which DoRA's gains leave as it is.
    """
    (columns, depth), rank = part.shape, max(len(adapter.down) for adapter in adapters)
    common = *sites.grouping, sites.add(adapters), space(rank), rank
    dots = dot_op(Linear(adapters[0].down, None), 0, 0, 0, 0, lambda _: 0).kernel
    return (
        Op(_down_kernel(), (*common, x, depth, space(depth), dots.address)),
        Op(_up_kernel(adapters[0].up.dtype), (*common, out, columns, *typed(part.bias, place))),
    )


@functools.cache
def _down_kernel() -> Any:
    def lower(args: Any) -> None:
        call, depth = scratch(_CALL, INT64), args[_DEPTH]
        task = claim(args) if args[_LENGTH] else 0
        while task < args[_LENGTH]:
            group = advance(pointer(args[_GROUPS], INT64), task * GROUP)
            line, first, count = advance(pointer(group[TABLE], INT64), args[_SITE] * LINE), group[FIRST], group[COUNT]
            rows = advance(pointer(args[_ORDER], INT64), first)
            if line[RANK]:
                inputs = args[_X] + 4 * rows[0] * depth
                if rows[count - 1] - rows[0] >= count:
                    inputs = args[_GATHERED] + 4 * first * depth
                    for row in range(count):
                        source = advance(pointer(args[_X], FP32), rows[row] * depth)
                        for index in range(0, depth, LANES):
                            store(pointer(inputs, FP32), row * depth + index, load(source, index))
                low = args[_LOW] + 4 * first * args[_MOST_RANK]
                call[0], call[1], call[2], call[3], call[4] = 0, inputs, line[DOWN], 0, low
                call[5], call[6], call[7], call[8], call[9] = count, line[RANK], depth, 1, 0
                call_kernel(args[_DOTS], call)
            task = claim(args)

    return compile_kernel(lower)


@functools.cache
def _up_kernel(dtype: torch.dtype) -> Any:
    element, item_size = ELEMENTS[dtype], dtype.itemsize

    def adapt(args: Any) -> None:
        task = claim(args) if args[_LENGTH] else 0
        out, columns = pointer(args[_OUT], FP32), args[_COLUMNS]
        turned, update = scratch(_TURNED, FP32), scratch(_UPDATE, FP32)
        starts, lines, vectors = scratch(LANES, INT64), scratch(_RANKS, INT64), scratch(OUTER_VECTORS, INT64)
        for index in range(_RANKS):
            lines[index] = index * _BLOCK
        for index in range(OUTER_VECTORS):
            vectors[index] = index * LANES
        spans = max(parts(columns, _SPAN), 2 if args[_LENGTH] == 1 else 1)
        span = parts(columns, spans * _BLOCK) * _BLOCK

        while task < args[_LENGTH] * spans:
            group, first = advance(pointer(args[_GROUPS], INT64), task // spans * GROUP), task % spans * span
            line, count = advance(pointer(group[TABLE], INT64), args[_SITE] * LINE), group[COUNT]
            rows = advance(pointer(args[_ORDER], INT64), group[FIRST])
            low = advance(pointer(args[_LOW], FP32), group[FIRST] * args[_MOST_RANK])
            up, rank, scale = pointer(line[UP], element), line[RANK], splat(as_float(line[SCALE]))
            last, pitch = min(first + span, columns), rank * item_size
            fetched, end = line[UP] + first * pitch, line[UP] + last * pitch
            for index in range(LANES):
                starts[index] = index * rank
            for left in range(first, last if rank else 0, _BLOCK):
                width = min(_BLOCK, columns - left)
                plain = width == _BLOCK and not (line[BIAS] or line[GAINS])
                while fetched < min(line[UP] + (left + _BLOCK) * pitch + _AHEAD_BYTES, end):
                    prefetch(fetched)
                    fetched += 64
                for start in range(0, rank, _RANKS):
                    length = min(_RANKS, rank - start)
                    for column in range(0, _BLOCK, LANES):
                        for index in range(0, length, LANES):
                            source, target = (left + column) * rank + start + index, index * _BLOCK + column
                            # A square may reach into the next column's ranks, but not past the end.
                            if source + (LANES - 1) * rank + LANES <= columns * rank:
                                transpose_tile(advance(up, source), starts, advance(turned, target), _BLOCK)
                                continue
                            for place in range(LANES * min(LANES, length - index)):
                                down, across = place // LANES, place % LANES
                                value = read(up, source + across * rank + down) if column + across < width else FP32
                                turned[target + down * _BLOCK + across] = value
                    for top in range(0, count, OUTER_ROWS):
                        height, inputs = min(OUTER_ROWS, count - top), advance(low, top * rank + start)
                        outer_tile(
                            height,
                            length,
                            inputs,
                            rank,
                            turned,
                            lines,
                            vectors,
                            update,
                            _BLOCK,
                            0,
                            turned,
                            lines,
                            False,
                        )
                        for row in range(height):
                            sums, results = (
                                advance(update, row * _BLOCK),
                                advance(out, rows[top + row] * columns + left),
                            )
                            for column in range(0, _BLOCK if plain else 0, LANES):
                                store(results, column, fma(scale, load(sums, column), load(results, column)))
                            if not plain:
                                _add(args, line, sums, results, left, width, start == 0, start + length == rank)
            task = claim(args)

    return compile_kernel(adapt, dtype)


@compiled
def _add(args: Any, line: Any, sums: Any, results: Any, left: int, width: int, first: bool, last: bool) -> None:
    """Where there is a bias, a gain or an edge. The `sums` are of the `first` ranks, the `last`, both or neither."""
    totals, others, scale = scratch(_BLOCK, FP32), scratch(_BLOCK, FP32), splat(as_float(line[SCALE]))
    for index in range(width):
        totals[index] = results[index]
    for index in range(width if first and line[BIAS] else 0):
        sums[index] += read_any(line[BIAS], line[BIAS_DTYPE], left + index)
    for column in range(0, width, LANES):
        store(totals, column, fma(scale, load(sums, column), load(totals, column)))
    if last and line[GAINS]:
        for index in range(width):
            others[index] = (
                read_any(args[_BASE_BIAS], args[_BASE_BIAS_DTYPE], left + index) if args[_BASE_BIAS] else FP32
            )
        for index in range(width):
            totals[index] = (totals[index] - others[index]) * pointer(line[GAINS], FP32)[left + index] + others[index]
    for index in range(width):
        results[index] = totals[index]
