"""A linear layer that reads the weights where they lie, in their own dtype.

A task takes a panel of rows through a span of columns, a tile of weights at a time, and meanwhile prefetches the
next tile. Only two shortcuts for few rows change the order of a row's sums, and an invariant call forgoes them.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels import reference
from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.launches import ADD, GELU, SILU, STORE, Argument, Op, launch
from pagedllm_kernels.cpu.packing import BAND, load_packed, pack_op, store_packed, whole_bands
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    IS_AMD,
    LANES,
    advance,
    compiled,
    exp,
    lane,
    load,
    parts,
    pointer,
    read,
    scratch,
    splat,
    store,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import DOT_BANDS, DOT_COLUMNS, STEP, dot_tile

_PANEL, _SPAN = 132, 256
_SUMS = _PANEL * _SPAN
_TASKS_PER_THREAD = 16
# A span is whole tiles, and whole cache lines of the output.
_SPAN_UNIT = 16
# A short piece of a tile stays in L1 while the rows pass by. A piece is less than half as deep again as these.
_SHORT_PIECE, _LONG_PIECE = 288, 704
_COPY_ROW = _LONG_PIECE * 3 // 2 + STEP
_COPY = DOT_COLUMNS * _COPY_ROW
_PAGE_BYTES = 4096
# So many inputs stay in L2 while the weights pass through it.
_CACHED_INPUTS = 96 * 1024 if LANES == 16 else 48 * 1024
# From this many rows on, a BLAS that has instructions for the dtype is at least as fast.
_BLAS_ROWS = 192
# For one fp32 row and fewer weights than this, what counts is that torch runs less Python.
_FEW_WEIGHTS = 2**16 if IS_AMD else 2**22
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def linear(x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
    if part.adapters or part.transposed or part.quantisation:
        return reference.linear(x, part, invariant, adapters)
    weight, bias = part.weight.data, None if part.bias is None else part.bias.data
    columns, depth = weight.shape
    if x.shape[-1] != depth or not (x.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot multiply {list(x.shape)} on {x.device} by {list(weight.shape)} on {weight.device}.")
    rows = x.numel() // depth
    small = x.dtype == torch.float32 and rows == 1 and columns * depth < _FEW_WEIGHTS
    if not invariant and x.dtype == weight.dtype and (small or blas_is_faster(x)):
        return torch.nn.functional.linear(x, weight, bias)
    wide = x.float().contiguous()
    packed, out = wide.new_empty(whole_bands(rows), depth), wide.new_empty((*x.shape[:-1], columns))
    launch(pack_op(wide.data_ptr(), packed.data_ptr(), rows, depth))
    places = (packed.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
    launch(linear_op(*places, rows, weight, torch.get_num_threads(), invariant))
    return out.to(x.dtype)


def blas_is_faster(x: Tensor) -> bool:
    return x.numel() >= _BLAS_ROWS * x.shape[-1] and x.dtype in _blas_dtypes()


@functools.cache
def _blas_dtypes() -> tuple[torch.dtype, ...]:
    if IS_AMD:  # there torch's BLAS, Intel's, uses narrow vectors, and one thread for one row
        return ()
    return (torch.float32, torch.bfloat16) if torch.cpu._is_amx_tile_supported() else (torch.float32,)


def linear_op(
    x: Argument,
    weight: Argument,
    bias: Argument,
    out: Argument,
    rows: Argument,
    like: Tensor,
    threads: Argument,
    invariant: bool,
    ending: int = STORE,
    gates: Argument = 0,
) -> Op:
    """`x` is packed, and so is `out` after an activation. `like` has the weight's shape and dtype.

    `bias` is 0 for none.
    """
    return Op(_kernel(like.dtype), (x, weight, bias, out, rows, *like.shape, threads, invariant, ending, gates))


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element, size = ELEMENTS[dtype], dtype.itemsize

    def linear(args: Any) -> None:
        x, weight, bias = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], element)
        out, rows, columns, depth, threads = pointer(args[4], FP32), args[5], args[6], args[7], args[8]
        invariant, ending, gates = args[9], args[10], pointer(args[11], FP32)
        sums, biases, copy = scratch(_SUMS, FP32), scratch(_SPAN, FP32), scratch(_COPY, FP32)

        piece = _SHORT_PIECE if invariant or rows > DOT_BANDS * BAND else _LONG_PIECE
        pieces = max(1, (depth + piece // 2) // piece)
        piece = parts(depth, pieces * STEP) * STEP
        pieces = parts(depth, piece)
        panel = parts(rows, max(parts(rows, _PANEL), 1) * DOT_BANDS * BAND) * DOT_BANDS * BAND
        panels = parts(rows, max(panel, 1))
        # Weights stream best in the order in which they lie, but then all of a panel's depth must stay in cache.
        in_order = pieces == 1 or min(panel, rows) * depth <= _CACHED_INPUTS or rows <= BAND
        spans = parts(threads * (_TASKS_PER_THREAD if in_order else _TASKS_PER_THREAD // 4), max(panels, 1))
        span = max(1, parts(columns, max(spans, parts(columns, _SPAN)) * _SPAN_UNIT)) * _SPAN_UNIT
        spans = parts(columns, span)

        # A lone row is unpacked, so that it takes less of L1. It has no use for the rest of the sums.
        lone = rows == 1 and not invariant and depth <= _SUMS - BAND * _SPAN
        plain = advance(sums, BAND * _SPAN)
        for index in range(0, depth if lone else 0, LANES):
            store(plain, index, load_packed(x, 0, depth, index))

        task = claim(args)
        while task < panels * spans:
            top, left = task // spans * panel, task % spans * span
            height, width = min(panel, rows - top), min(span, columns - left)
            bands = parts(height, BAND)
            passes = parts(bands, DOT_BANDS)
            pace = parts(STEP, passes)
            for index in range(0, bands * BAND * span, LANES):
                store(sums, index, splat(0))

            column, start = 0, 0
            for remaining in range(parts(width, DOT_COLUMNS) * pieces - 1, -1, -1):
                length, weights = min(piece, depth - start), advance(weight, (left + column) * depth + start)
                next_column, next_start, following = column + DOT_COLUMNS, start, left + column + DOT_COLUMNS
                if in_order:
                    next_column, next_start = (column, start + piece) if start + piece < depth else (next_column, 0)
                    if column + DOT_COLUMNS >= width and not start:
                        task = claim(args)  # as late as prefetching allows, which keeps the threads level
                    if column + DOT_COLUMNS >= width:
                        following = task % spans * span
                    next_piece = start
                else:
                    if next_column >= width:
                        next_column, next_start, following = 0, start + piece, left
                    if not remaining:
                        task = claim(args)
                        next_start, following = 0, task % spans * span
                    next_piece = next_start
                if task >= panels * spans:
                    ahead, stride, step = weights, 0, 0
                elif in_order and (bands > (DOT_BANDS if size == 4 else 1) or depth * size < _PAGE_BYTES):
                    # The hardware follows one stream in each page, so rows that share one go in turn, as do all
                    # when there is time.
                    ahead = advance(weight, following * depth + start * DOT_COLUMNS)
                    stride, step = pace, pace * DOT_COLUMNS
                else:
                    ahead, stride, step = advance(weight, following * depth + next_piece), depth, pace

                # A copy is converted only once, and its rows do not compete for the same sets of the cache.
                copies = (passes > 2 and (size < 4 or not in_order)) or column + DOT_COLUMNS > width
                for offset in range(DOT_COLUMNS if copies else 0):
                    source = advance(weights, min(offset, width - column - 1) * depth)
                    for index in range(0, length, LANES):
                        store(copy, offset * _COPY_ROW + index, load(source, index))
                band = 0
                while band < bands:
                    # Four bands go as two and two, since one alone is bound by its loads.
                    count = 2 if bands - band == 4 else min(DOT_BANDS, bands - band)
                    inputs = advance(plain, start) if lone else advance(x, (top + band * BAND) * depth + start * BAND)
                    target, case = advance(sums, (band * span + column) * BAND), 0 if lone else count
                    if copies:
                        dot_tile(case, length, inputs, depth, copy, _COPY_ROW, target, span, ahead, stride, step)
                    else:
                        dot_tile(case, length, inputs, depth, weights, depth, target, span, ahead, stride, step)
                    band, ahead = band + count, advance(ahead, length // STEP * step)
                column, start = next_column, next_start

            for column in range(span):
                biases[column] = read(bias, left + column) if args[3] and column < width else FP32
            _finish(sums, biases, span, out, gates, columns, top, height, left, width, ending)

    return compile_kernel(linear, dtype)


@compiled
def _finish(
    sums: Any,
    biases: Any,
    span: int,
    out: Any,
    gates: Any,
    columns: int,
    top: int,
    height: int,
    left: int,
    width: int,
    ending: int,
) -> None:
    """Only `STORE` takes a width that is not whole vectors."""
    for row in range(height):
        for column in range(0, width, LANES):
            place = (top + row) * columns + left + column
            value = load_packed(sums, row, span, column) + load(biases, column)
            if ending >= SILU:
                gate = load(gates, place)
                # Both are the gate times a sigmoid.
                slope = splat(_GELU_LINEAR) + splat(_GELU_CUBIC) * gate * gate if ending == GELU else splat(1)
                value = gate / (splat(1) + exp(splat(0) - gate * slope)) * value
                store_packed(out, top + row, columns, left + column, value)
            elif column + LANES <= width:
                store(out, place, value + load(out, place) if ending == ADD else value)
            else:
                for index in range(width - column):
                    out[place + index] = lane(value, index)
