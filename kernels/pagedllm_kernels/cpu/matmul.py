"""A linear layer that reads the weights where they lie, in their own dtype."""

import functools
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    LANES,
    advance,
    compiled,
    lane,
    load,
    pointer,
    scratch,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel, launch
from pagedllm_kernels.cpu.tiles import DOT_COLUMNS, DOT_ROWS, dot_tile

# A tile of weights this deep stays in L1 beside a tile of inputs, and a panel of inputs stays in L2.
_DEPTH = 768
_PANEL = 120
_WIDENED = DOT_COLUMNS * _DEPTH
_MOST_TASK_COLUMNS = 2048


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in fp32, for `x` of `[..., depth]` and a contiguous `weight` of `[columns, depth]`.

    `depth` is a multiple of 16.
    """
    columns, depth = weight.shape
    x = x.float().contiguous()
    out = x.new_empty((*x.shape[:-1], columns))
    threads = torch.get_num_threads()
    arguments = (x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel() // depth, columns, depth, threads)
    launch(_kernel(weight.dtype), threads, *arguments)
    return out


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def linear(args: Any) -> None:
        x, weight, out = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], FP32)
        rows, columns, depth, threads = args[4], args[5], args[6], args[7]
        spans = threads * _parts(columns, threads * _MOST_TASK_COLUMNS)
        span = _parts(columns, spans * LANES) * LANES
        panels = _parts(rows, _PANEL)
        panel = _parts(rows, max(panels, 1) * DOT_ROWS) * DOT_ROWS
        task = claim(args)
        while task < panels * spans:
            row, column = task // spans * panel, task % spans * span
            _multiply(
                advance(x, row * depth),
                advance(weight, column * depth),
                advance(out, row * columns + column),
                min(panel, rows - row),
                max(0, min(span, columns - column)),
                depth,
                columns,
            )
            task = claim(args)

    return compile_kernel(linear, dtype)


@compiled
def _parts(amount: int, size: int) -> int:
    return (amount + size - 1) // size


@compiled
def _multiply(x: Any, weight: Any, out: Any, rows: int, columns: int, depth: int, out_stride: int) -> None:
    tiled = columns - columns % DOT_COLUMNS
    for row in range(rows):
        for column in range(tiled):
            out[row * out_stride + column] = 0
        for column in range(tiled, columns):
            sums = splat(0)
            for index in range(0, depth, LANES):
                sums = sums + load(x, row * depth + index) * load(weight, column * depth + index)
            out[row * out_stride + column] = lane(total(sums), 0)

    row_tiles = _parts(rows, DOT_ROWS)
    piece = depth if row_tiles == 1 else _parts(depth, _parts(depth, _DEPTH) * LANES) * LANES
    # The row tiles share out the fetching of the next weights, so that memory and arithmetic overlap.
    fetch_step = _parts(LANES, max(row_tiles, 1))
    widened = scratch(_WIDENED, FP32)
    for start in range(0, depth, piece):
        length = min(piece, depth - start)
        for column in range(0, tiled, DOT_COLUMNS):
            weights = advance(weight, column * depth + start)
            reused = row_tiles > 2
            if reused:
                for offset in range(DOT_COLUMNS):
                    for index in range(0, length, LANES):
                        store(widened, offset * length + index, load(weights, offset * depth + index))
            for tile in range(row_tiles):
                row = tile * DOT_ROWS
                count = min(DOT_ROWS, rows - row)
                inputs, target = advance(x, row * depth + start), advance(out, row * out_stride + column)
                ahead = advance(weights, DOT_COLUMNS * depth + tile * length // row_tiles)
                if reused:
                    dot_tile(
                        count,
                        length,
                        inputs,
                        depth,
                        widened,
                        length,
                        target,
                        out_stride,
                        ahead,
                        depth,
                        fetch_step,
                    )
                else:
                    dot_tile(
                        count,
                        length,
                        inputs,
                        depth,
                        weights,
                        depth,
                        target,
                        out_stride,
                        ahead,
                        depth,
                        fetch_step,
                    )
