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
from pagedllm_kernels.cpu.tiles import transpose_tile

_BLOCK, _RANKS = 4 * LANES, 64  # so many columns and ranks of `up` are transposed at a time
_TURNED = _RANKS * _BLOCK
_SPAN = 256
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
    element = ELEMENTS[dtype]

    def adapt(args: Any) -> None:
        out, columns = pointer(args[_OUT], FP32), args[_COLUMNS]
        turned, starts, update = scratch(_TURNED, FP32), scratch(LANES, INT64), scratch(_BLOCK, FP32)
        own_bias, base_bias, gain = scratch(_BLOCK, FP32), scratch(_BLOCK, FP32), scratch(_BLOCK, FP32)
        spans = parts(columns, _SPAN)

        task = claim(args) if args[_LENGTH] else 0
        while task < args[_LENGTH] * spans:
            group, first = advance(pointer(args[_GROUPS], INT64), task // spans * GROUP), task % spans * _SPAN
            about = advance(pointer(group[TABLE], INT64), args[_SITE] * LINE)
            rows, count = advance(pointer(args[_ORDER], INT64), group[FIRST]), group[COUNT]
            low = advance(pointer(args[_LOW], FP32), group[FIRST] * args[_MOST_RANK])
            up, rank, scale = pointer(about[UP], element), about[RANK], splat(as_float(about[SCALE]))
            has_bias, has_gains, gains = about[BIAS] != 0, about[GAINS] != 0, pointer(about[GAINS], FP32)
            for index in range(LANES):
                starts[index] = index * rank
            for left in range(first, min(first + _SPAN, columns) if rank else 0, _BLOCK):
                width = min(_BLOCK, columns - left)
                for index in range(width if has_gains else 0):
                    gain[index], base = gains[left + index], args[_BASE_BIAS]
                    base_bias[index] = read_any(base, args[_BASE_BIAS_DTYPE], left + index) if base else FP32
                for index in range(width if has_bias else 0):
                    own_bias[index] = read_any(about[BIAS], about[BIAS_DTYPE], left + index)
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
                    for row in range(count):
                        a = b = c = d = splat(0)
                        for index in range(length):
                            factor, line = splat(low[row * rank + start + index]), advance(turned, index * _BLOCK)
                            a, b = fma(factor, load(line, 0), a), fma(factor, load(line, LANES), b)
                            c, d = fma(factor, load(line, 2 * LANES), c), fma(factor, load(line, 3 * LANES), d)
                        store(update, 0, a)
                        store(update, LANES, b)
                        store(update, 2 * LANES, c)
                        store(update, 3 * LANES, d)
                        results = advance(out, rows[row] * columns + left)
                        for column in range(0, width, LANES):
                            whole, total = column + LANES <= width, load(update, column)
                            for index in range(0 if whole else width - column):
                                update[column + index] = results[column + index]
                            total = total + load(own_bias, column) if has_bias and not start else total
                            total = fma(scale, total, load(results if whole else update, column))
                            if has_gains and start + length == rank:
                                kept = load(base_bias, column)
                                total = fma(total - kept, load(gain, column), kept)
                            store(results if whole else update, column, total)
                            for index in range(0 if whole else width - column):
                                results[column + index] = update[column + index]
            task = claim(args)

    return compile_kernel(adapt, dtype)
