"""The product with weights of `[columns, depth]`, dense or quantised, which are read where they lie.

A task takes a panel of rows through a span of columns, a tile of weights at a time, and meanwhile prefetches the next
tile. The first rows unpack a tile, and the others read that copy. The pieces of the depth follow from the depth alone.
"""

import functools
from typing import Any

import numpy as np

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.dot_tiles import RECIPROCAL_BITS, unpacked_tile, unpacking_tile
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, read_any, typed
from pagedllm_kernels.cpu.scales import scale_arguments, scale_kind, unpack_scales
from pagedllm_kernels.cpu.simd import FP32, LANES, advance, parts, pointer, scratch, splat, store
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.units import UNIT
from pagedllm_kernels.cpu.unpacking import FORMATS

_UINT8 = np.uint8(0)
_FIRST_ROWS, _LATER_ROWS, _PIECE, _CACHED_INPUTS = UNIT.unpacking_rows, UNIT.rows, UNIT.piece, UNIT.cached_inputs
_PANEL, _SPAN = 136, 256
_TILE, _EDGE, _SCALES = LANES * _PIECE, _PANEL * LANES, LANES * (_PIECE // 16 + 1)
_TASKS_PER_THREAD = 16
_TASK_BYTES = 32 * 1024  # of weights, times rows. Less would not pay for taking a task.
_SPAN_UNIT = 16  # whole tiles, and whole cache lines of the output


def dot_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """Without the adapters."""
    kind = part.quantisation
    name = str(part.weight.dtype).removeprefix("torch.") if kind is None else kind.codes
    form = [each.name for each in FORMATS].index(name)
    bias, bias_dtype = typed(part.bias, place)
    arguments = (x, place(part.weight), bias, out, rows, *part.shape, threads, bias_dtype)
    if kind is None:
        return Op(_kernel(form, 0, 0), arguments)
    return Op(_kernel(form, scale_kind(kind), int(kind.zeros is not None)), (*arguments, *scale_arguments(kind, place)))


@functools.cache
def _kernel(form: int, scale_form: int, has_zeros: int) -> Any:
    bits = FORMATS[form].bits

    def dots(args: Any) -> None:
        x, weight, out = pointer(args[1], FP32), pointer(args[2], _UINT8), pointer(args[4], FP32)
        rows, columns, depth, threads = args[5], args[6], args[7], args[8]
        copy, biases, edge_out = scratch(_TILE, FP32), scratch(LANES, FP32), scratch(_EDGE, FP32)
        edge, scales, zeros = scratch(_TILE, FP32), scratch(_SCALES, FP32), scratch(_SCALES, FP32)
        group, table = (args[10], pointer(args[11], FP32)) if bits < 16 else (depth, scales)
        pitch, reciprocal = depth * bits // 8, (1 << RECIPROCAL_BITS) // group + 1
        store(biases, 0, splat(0))

        piece = parts(depth, parts(depth, _PIECE) * 32) * 32
        pieces = parts(depth, piece)
        panels = parts(rows, _PANEL)
        panel = parts(rows, max(panels, 1))
        # Weights stream best in the order in which they lie, but then all of a panel's depth must stay in cache.
        in_order = pieces == 1 or panel * depth <= _CACHED_INPUTS or rows <= 4 * LANES
        tasks = threads * (_TASKS_PER_THREAD if in_order else _TASKS_PER_THREAD // 4)
        spans = parts(min(tasks, max(threads, rows * columns * pitch // _TASK_BYTES)), max(panels, 1))
        span = parts(columns, max(spans, parts(columns, _SPAN)) * _SPAN_UNIT) * _SPAN_UNIT
        spans = parts(columns, span)

        task = claim(args)
        while task < panels * spans:
            top, left = task // spans * panel, task % spans * span
            height, right = min(panel, rows - top), min(left + span, columns)
            passes = 1 + parts(max(height - _FIRST_ROWS, 0), _LATER_ROWS)
            column, start, ended = left, 0, False
            while not ended:
                length, width = min(piece, depth - start), min(LANES, right - column)
                last_piece, last_tile = start + piece >= depth, column + LANES >= right
                ended = last_piece and last_tile
                if in_order:
                    next_column, next_start = (column + LANES, 0) if last_piece else (column, start + piece)
                    # Each piece prefetches its share of the next tile, all passes a part of that.
                    following, offset, pace, move = column + LANES, start * LANES, parts(64, passes), 0
                    leaves, claims = last_tile, last_tile and not start
                else:
                    next_column, next_start = (left, start + piece) if last_tile else (column + LANES, start)
                    # Each of the first passes prefetches one column of the next piece.
                    following, offset, pace, move = next_column, 0 if ended else next_start, 64 // LANES, pitch
                    leaves = claims = ended
                if claims:
                    task = claim(args)  # as late as prefetching allows, which keeps the threads level
                if leaves:
                    following, pace = (task % spans * span, pace) if task < panels * spans else (column, 0)
                ahead = advance(weight, following * pitch + offset * bits // 8)
                move = move or length * LANES * bits // 512 * pace

                weights, stride = advance(weight, column * pitch + start * bits // 8), pitch
                target, target_stride = advance(out, top * columns + column), columns
                if width < LANES:
                    # A tile would pass the end of the weights and of the rows, so it works on copies.
                    whole, stride = weights, length * bits // 8
                    weights, target, target_stride = pointer(edge, _UINT8), edge_out, LANES
                    for lane in range(LANES):
                        for index in range(stride):
                            weights[lane * stride + index] = whole[min(lane, width - 1) * pitch + index]
                for lane in range(width if args[3] and not start else 0):
                    biases[lane] = read_any(args[3], args[9], column + lane)
                first_group = start * reciprocal >> RECIPROCAL_BITS
                if bits < 16:
                    groups = first_group, ((start + length - 1) * reciprocal >> RECIPROCAL_BITS) + 1
                    unpack_scales(form, scale_form, has_zeros, advance(args, 10), column, width, groups, scales, zeros)
                source = (weights, stride, scales, zeros, table, start - first_group * group, reciprocal)

                row = 0
                for number in range(passes):
                    # The last two passes share their rows, since one row alone is bound by the sums' latency.
                    count = min(_LATER_ROWS if number else _FIRST_ROWS, height - row)
                    count = (height - row + 1) // 2 if number and number == passes - 2 else count
                    results = advance(target, row * target_stride)
                    addend, addend_stride = (results, target_stride) if start else (biases, 0)
                    inputs = advance(x, (top + row) * depth + start)
                    work = (
                        count,
                        length,
                        inputs,
                        depth,
                        copy,
                        addend,
                        addend_stride,
                        results,
                        target_stride,
                        ahead,
                        pace,
                    )
                    if number:
                        unpacked_tile(form, work)
                    else:
                        unpacking_tile(form, has_zeros, int(passes > 1), work, source)
                    row, ahead = row + count, advance(ahead, move if in_order or number < LANES - 1 else 0)
                for row in range(height if width < LANES and last_piece else 0):
                    for lane in range(width):
                        out[(top + row) * columns + column + lane] = edge_out[row * LANES + lane]
                column, start = next_column, next_start

    dots.__name__ = f"dots_{form}_{scale_form}_{has_zeros}"  # each has its own cache file and symbols
    return compile_kernel(dots)
