"""A linear layer that reads the weights where they lie, in their own dtype."""

import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.program import Argument, Op, launch
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    LANES,
    advance,
    compiled,
    lane,
    load,
    pointer,
    read,
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import DOT_COLUMNS, DOT_ROWS, dot_tile

# A tile of weights this deep stays in L1 beside a tile of inputs, and a panel of inputs stays in L2.
_DEPTH = 640
_PANEL = 120
_PACKED = DOT_COLUMNS * _DEPTH
# A task's columns: whole tiles, and whole cache lines of the output.
_SPAN_UNIT = 48
_WIDEST_SPAN = 40 * _SPAN_UNIT
# From this many rows on, a BLAS that has instructions for the dtype is at least as fast.
_BLAS_ROWS = 192


def linear(x: Tensor, part: Linear, invariant: bool = False) -> Tensor:
    weight, bias = part.weight.data, None if part.bias is None else part.bias.data
    columns, depth = weight.shape
    if x.shape[-1] != depth or not (x.is_cpu and weight.is_cpu):
        raise ValueError(f"Cannot multiply {list(x.shape)} on {x.device} by {list(weight.shape)} on {weight.device}.")
    # One fp32 row is bound by memory either way, and torch gets there with less Python.
    lone = x.dtype == torch.float32 and x.numel() == depth
    if not invariant and x.dtype == weight.dtype and (lone or blas_is_faster(x)):
        return torch.nn.functional.linear(x, weight, bias)
    wide = x.float().contiguous()
    out = wide.new_empty((*x.shape[:-1], columns))
    places = (wide.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
    launch(linear_op(*places, x.numel() // depth, weight, torch.get_num_threads()))
    return out.to(x.dtype)


def blas_is_faster(x: Tensor) -> bool:
    return x.numel() >= _BLAS_ROWS * x.shape[-1] and x.dtype in _blas_dtypes()


@functools.cache
def _blas_dtypes() -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.bfloat16) if torch.cpu._is_amx_tile_supported() else (torch.float32,)


def linear_op(
    x: Argument,
    weight: Argument,
    bias: Argument,
    out: Argument,
    rows: Argument,
    like: Tensor,
    threads: Argument,
    add: bool = False,
) -> Op:
    """`like` has the weight's shape and dtype. `bias` is 0 for none. With `add`, the result is added to `out`."""
    return Op(_kernel(like.dtype), (x, weight, bias, out, rows, *like.shape, threads, add))


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def linear(args: Any) -> None:
        x, weight, bias = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], element)
        out, rows, columns, depth, threads, add = pointer(args[4], FP32), args[5], args[6], args[7], args[8], args[9]
        spans = threads * _parts(columns, threads * _WIDEST_SPAN)
        span = _parts(columns, spans * _SPAN_UNIT) * _SPAN_UNIT
        panels = _parts(rows, _PANEL)
        panel = _parts(rows, max(panels, 1) * DOT_ROWS) * DOT_ROWS
        task = claim(args)
        while task < panels * spans:
            top, left = task // spans * panel, task % spans * span
            height, width = min(panel, rows - top), max(0, min(span, columns - left))
            target = advance(out, top * columns + left)
            for row in range(height):
                if not add:
                    for column in range(width):
                        target[row * columns + column] = 0
                if args[3]:
                    for column in range(width):
                        target[row * columns + column] += read(bias, left + column)
            _multiply(advance(x, top * depth), advance(weight, left * depth), target, height, width, depth, columns)
            task = claim(args)

    return compile_kernel(linear, dtype)


@compiled
def _parts(amount: int, size: int) -> int:
    return (amount + size - 1) // size


@compiled
def _multiply(x: Any, weight: Any, out: Any, rows: int, columns: int, depth: int, stride: int) -> None:
    """`out[:rows, :columns] += x @ weight.T`, where the rows of `out` are `stride` apart."""
    tiled = columns - columns % DOT_COLUMNS
    for row in range(rows):
        for column in range(tiled, columns):
            sums = splat(0)
            for index in range(0, depth, LANES):
                sums = sums + load(x, row * depth + index) * load(weight, column * depth + index)
            out[row * stride + column] += lane(total(sums), 0)

    # Weights that several tiles of rows will use are first copied to aligned fp32.
    packs = rows > 2 * DOT_ROWS
    piece = _parts(depth, _parts(depth, _DEPTH) * LANES) * LANES
    packed = scratch(_PACKED, FP32)
    for start in range(0, depth, piece):
        length = min(piece, depth - start)
        for column in range(0, tiled, DOT_COLUMNS):
            weights = advance(weight, column * depth + start)
            if packs:
                for offset in range(DOT_COLUMNS):
                    for index in range(0, length, LANES):
                        store(packed, offset * length + index, load(weights, offset * depth + index))
            # The first tiles fetch the next weights, each line once, so that memory and arithmetic overlap.
            ahead = advance(weights, DOT_COLUMNS * depth)
            for row in range(0, rows, DOT_ROWS):
                count, fetched = min(DOT_ROWS, rows - row), row // DOT_ROWS * 2
                inputs, target = advance(x, row * depth + start), advance(out, row * stride + column)
                if not packs:
                    dot_tile(count, length, inputs, depth, weights, depth, target, stride, ahead, depth, DOT_COLUMNS)
                elif fetched < DOT_COLUMNS:
                    pair = advance(ahead, fetched * depth)
                    dot_tile(count, length, inputs, depth, packed, length, target, stride, pair, depth, 2)
                else:
                    dot_tile(count, length, inputs, depth, packed, length, target, stride, ahead, depth, 0)
