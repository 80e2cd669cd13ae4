"""The second half of a low-rank adapter: from `x @ down.T`, into the linear's result."""

import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.contract import Adapter
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, read_any, typed
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT32,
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
from pagedllm_kernels.cpu.threads import as_float, claim, compile_kernel, float_bits
from pagedllm_kernels.cpu.tiles import transpose_tile

_BLOCK, _RANKS = 4 * LANES, 64  # so many columns and ranks of `up` are transposed at a time
_TURNED = _RANKS * _BLOCK
_PANEL, _SPAN = 32, 256


def adapter_op(
    adapter: Adapter,
    low: Argument,
    out: Argument,
    rows: Argument,
    numbers: Argument,
    base_bias: Tensor | None,
    place: Place,
) -> Op:
    """`low` is `[rows, rank]`. `out` already holds the `base_bias`, which DoRA's gains must leave as it is."""
    gains, biases = typed(adapter.gains, place)[0], (*typed(adapter.bias, place), *typed(base_bias, place))
    settings = (numbers, adapter.number, float_bits(adapter.scale), gains, *biases)
    return Op(_kernel(adapter.up.dtype), (low, place(adapter.up), out, rows, *adapter.up.shape, *settings))


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def adapt(args: Any) -> None:
        low, up, out = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], FP32)
        rows, columns, rank, numbers = args[4], args[5], args[6], pointer(args[7], INT32)
        scale, gains = splat(as_float(args[9])), pointer(args[10], FP32)
        turned, starts, update = scratch(_TURNED, FP32), scratch(LANES, INT64), scratch(_BLOCK, FP32)
        own_bias, base_bias, gain = scratch(_BLOCK, FP32), scratch(_BLOCK, FP32), scratch(_BLOCK, FP32)
        for index in range(_BLOCK):
            own_bias[index], base_bias[index], gain[index] = 0, 0, 1
        for index in range(LANES):
            starts[index] = index * rank
        spans = parts(columns, _SPAN)

        task = claim(args) if args[7] or not args[8] else parts(rows, _PANEL) * spans
        while task < parts(rows, _PANEL) * spans:
            top, first = task // spans * _PANEL, task % spans * _SPAN
            for left in range(first, min(first + _SPAN, columns), _BLOCK):
                width = min(_BLOCK, columns - left)
                for index in range(width if args[10] else 0):
                    gain[index] = gains[left + index]
                    base_bias[index] = read_any(args[13], args[14], left + index) if args[13] else FP32
                for index in range(width if args[11] else 0):
                    own_bias[index] = read_any(args[11], args[12], left + index)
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
                    for row in range(top, min(top + _PANEL, rows)):
                        if args[7] and numbers[row] != args[8]:
                            continue
                        a = b = c = d = splat(0)
                        for index in range(length):
                            factor, line = splat(low[row * rank + start + index]), advance(turned, index * _BLOCK)
                            a, b = fma(factor, load(line, 0), a), fma(factor, load(line, LANES), b)
                            c, d = fma(factor, load(line, 2 * LANES), c), fma(factor, load(line, 3 * LANES), d)
                        store(update, 0, a)
                        store(update, LANES, b)
                        store(update, 2 * LANES, c)
                        store(update, 3 * LANES, d)
                        results = advance(out, row * columns + left)
                        for column in range(0, width, LANES):
                            whole, total = column + LANES <= width, load(update, column)
                            for index in range(0 if whole else width - column):
                                update[column + index] = results[column + index]
                            total = total if start else total + load(own_bias, column)
                            total = fma(scale, total, load(results if whole else update, column))
                            if args[10] and start + length == rank:
                                kept = load(base_bias, column)
                                total = fma(total - kept, load(gain, column), kept)
                            store(results if whole else update, column, total)
                            for index in range(0 if whole else width - column):
                                results[column + index] = update[column + index]
            task = claim(args)

    return compile_kernel(adapt, dtype)
