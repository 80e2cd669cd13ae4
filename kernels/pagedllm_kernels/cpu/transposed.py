"""The product with dense weights of `[depth, columns]`. Each sum takes its products in order, so it is invariant."""

import functools
from typing import Any

import torch

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, typed
from pagedllm_kernels.cpu.simd import ELEMENTS, FP32, INT64, LANES, advance, load, parts, pointer, scratch, splat, store
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import OUTER_ROWS, OUTER_VECTORS, outer_tile

_TILE = OUTER_VECTORS * LANES
_PANEL, _SPAN, _PIECE = 8 * OUTER_ROWS, 512, 32
_FEW_PIECE = 8
_SUMS = _PANEL * _SPAN


def transposed_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """Without the adapters. Its arguments are those of `dot_op`."""
    bias, bias_dtype = typed(part.bias, place)
    return Op(_kernel(part.weight.dtype), (x, place(part.weight), bias, out, rows, *part.shape, threads, bias_dtype))


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def transposed(args: Any) -> None:
        x, weight, bias = pointer(args[1], FP32), pointer(args[2], element), pointer(args[3], element)
        out, rows, columns, depth, threads = pointer(args[4], FP32), args[5], args[6], args[7], args[8]
        sums, lines, vectors = scratch(_SUMS, FP32), scratch(_PIECE, INT64), scratch(OUTER_VECTORS, INT64)
        for line in range(_PIECE):
            lines[line] = line * columns
        # With few rows, memory is the limit, and it streams best from a few long runs of weights.
        few = rows <= OUTER_ROWS
        piece, widest = (_FEW_PIECE, _SUMS // OUTER_ROWS) if few else (_PIECE, _SPAN)
        spans = parts(parts(columns, widest), threads) * threads if few else max(2 * threads, parts(columns, widest))
        span = parts(columns, spans * _TILE) * _TILE
        spans = parts(columns, span)

        task = claim(args)
        while task < parts(rows, _PANEL) * spans:
            top, left = task // spans * _PANEL, task % spans * span
            height, width = min(_PANEL, rows - top), min(span, columns - left)
            for row in range(height):
                for column in range(0, span, LANES):
                    biased = args[3] != 0 and column < width
                    store(sums, row * span + column, load(bias, left + column) if biased else splat(0))
            for start in range(0, depth, piece):
                length, weights = min(piece, depth - start), advance(weight, start * columns + left)
                ahead = advance(weights, piece * columns)
                for column in range(0, width, _TILE):
                    # A tile that passes the edge repeats the last vector.
                    for vector in range(OUTER_VECTORS):
                        vectors[vector] = min(column + vector * LANES, width - LANES)
                    for row in range(0, height, OUTER_ROWS):
                        inputs, target = advance(x, (top + row) * depth + start), advance(sums, row * span + column)
                        count, fetch = min(OUTER_ROWS, height - row), row == 0 and start + piece < depth
                        outer_tile(
                            count, length, inputs, depth, weights, lines, vectors, target, span, 1, ahead, lines, fetch
                        )
            for row in range(height):
                for column in range(0, width, LANES):
                    store(out, (top + row) * columns + left + column, load(sums, row * span + column))
            task = claim(args)

    return compile_kernel(transposed, dtype)
