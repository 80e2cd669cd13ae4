"""The product with weights of `[columns, depth]`, dense or quantised, which are read where they lie.

A task takes a panel of rows through a span of columns, a tile of weights at a time, and meanwhile prefetches the next
tile. The first rows unpack a tile, and the others read that copy. The pieces of the depth follow from the depth alone.

The span is cut into `LANES` equal runs of columns, and a tile takes the next column of each. So a task reads that many
long streams, from which one core gets about half as many bytes again in a second as from a single one.
"""

import functools
from typing import Any

import numpy as np

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.dot_tiles import RECIPROCAL_BITS, SCALED, SHIFTED, UNSCALED, unpacked_tile, unpacking_tile
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, read_any, typed
from pagedllm_kernels.cpu.scales import scale_arguments, scale_kind, unpack_scales
from pagedllm_kernels.cpu.simd import FP32, INT64, LANES, advance, compiled, load, parts, pointer, scratch, splat, store
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import transpose_tile
from pagedllm_kernels.cpu.units import UNIT
from pagedllm_kernels.cpu.unpacking import FORMATS, PAIRS, form_of

_UINT8 = np.uint8(0)
_FIRST_ROWS, _LATER_ROWS, _PIECE, _CACHED_INPUTS = UNIT.unpacking_rows, UNIT.rows, UNIT.piece, UNIT.cached_inputs
_PANEL, _SPAN = 92, 1024
_SUMS = 256 * _PANEL
# The last task may have almost `LANES` more tiles, and tiles are transposed in squares.
_SPARE = 2 * LANES * LANES
_SUMS_SPACE, _LINE = _SUMS + _SPARE * _PANEL, _SPAN + 2 * LANES
_TILE, _SCALES = LANES * _PIECE, LANES * (_PIECE // 16 + 1)
_TASKS_PER_THREAD = 16
_TASK_BYTES = 16 * 1024 * LANES  # of weights, for up to `LANES` rows. Shorter streams are slower.
_NEAR_BYTES = 384  # a single pass reads evenly, so it need not fill L1 with a whole tile ahead
_SPAN_UNIT = 16  # whole tiles, and whole cache lines of the output


def dot_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """Without the adapters."""
    kind, form = part.quantisation, form_of(part)
    bias, bias_dtype = typed(part.bias, place)
    arguments = (x, place(part.weight), bias, out, rows, *part.shape, threads, bias_dtype)
    if kind is None:
        return Op(_kernel(form, 0, UNSCALED), arguments)
    # One scale for a whole column is applied to its sum.
    scaling = SHIFTED if kind.zeros is not None else SCALED if kind.group < kind.depth else UNSCALED
    return Op(_kernel(form, scale_kind(kind), scaling), (*arguments, *scale_arguments(kind, place)))


def pair_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """`dot_op` for packed `x` and dense bf16 weights."""
    (bias, bias_dtype), (columns, depth) = typed(part.bias, place), part.shape
    arguments = (x, place(part.weight), bias, out, rows, columns, depth // 2, threads, bias_dtype)
    return Op(_kernel(PAIRS, 0, UNSCALED), arguments)


@functools.cache
def _kernel(form: int, scale_form: int, scaling: int) -> Any:
    bits, has_zeros = FORMATS[form].bits, int(scaling == SHIFTED)

    def dots(args: Any) -> None:
        x, weight = pointer(args[1], FP32), pointer(args[2], _UINT8)
        rows, columns, depth, threads = args[5], args[6], args[7], args[8]
        copy, sums, nothing = scratch(_TILE, FP32), scratch(_SUMS_SPACE, FP32), scratch(LANES, FP32)
        scales, zeros = scratch(_SCALES, FP32), scratch(_SCALES, FP32)
        about_scales = advance(args, 10)  # from `scale_arguments`, which start with these two
        group, table = (about_scales[0], pointer(about_scales[1], FP32)) if bits < 16 else (depth, scales)
        pitch, reciprocal = depth * bits // 8, (1 << RECIPROCAL_BITS) // group + 1
        store(nothing, 0, splat(0))

        piece = parts(depth, parts(depth, _PIECE) * 32) * 32
        panels = max(parts(rows, _PANEL), 1)
        panel = max(parts(rows, panels), 1)
        # Weights stream best in the order in which they lie, but then all of a panel's depth must stay in cache.
        in_order = panel * depth <= _CACHED_INPUTS or rows <= 2 * LANES
        each = parts(rows, LANES) * columns * pitch // (threads * _TASK_BYTES)
        spans = parts(threads * min(max(each, 1), _TASKS_PER_THREAD if in_order else _TASKS_PER_THREAD // 4), panels)
        widest = min(_SPAN, _SUMS // (panel * _SPAN_UNIT) * _SPAN_UNIT)
        span = min(parts(columns, spans * _SPAN_UNIT) * _SPAN_UNIT, widest)
        spans = parts(columns, span)

        task = claim(args)
        while rows and task < panels * spans:
            top, left = task // spans * panel, task % spans * span
            height, width = min(panel, rows - top), min(span, columns - left)
            passes = 1 + parts(max(height - _FIRST_ROWS, 0), _LATER_ROWS)
            # Where the columns do not divide evenly, each run goes on into the next, and the last reaches the end.
            run = width // LANES
            tiles, stride = run + width % LANES, run * pitch
            tile, start, ended = 0, 0, False
            while not ended:
                length, last_piece, last_tile = min(piece, depth - start), start + piece >= depth, tile + 1 == tiles
                if in_order:
                    next_tile, next_start = (tile + 1, 0) if last_piece else (tile, start + piece)
                else:
                    next_tile, next_start = (0, start + piece) if last_tile else (tile + 1, start)
                weights = advance(weight, (left + tile) * pitch + start * bits // 8)
                ahead = advance(weight, (left + next_tile) * pitch + next_start * bits // 8)
                if passes == 1 and in_order:
                    ahead = advance(weights, _NEAR_BYTES)
                if ended := last_piece and last_tile:
                    task = claim(args)  # as late as prefetching allows, which keeps the threads level
                    ahead = advance(weight, task % spans * span * pitch) if task < panels * spans else weights

                first_group = start * reciprocal >> RECIPROCAL_BITS
                if bits < 16 and (scaling != UNSCALED or last_piece):
                    groups = first_group, ((start + length - 1) * reciprocal >> RECIPROCAL_BITS) + 1
                    unpack_scales(form, scale_form, has_zeros, about_scales, left + tile, run, groups, scales, zeros)
                source = (weights, scales, zeros, table, start - first_group * group, reciprocal)
                # Each pass prefetches its share of the next tile.
                row, pace = 0, parts(64, passes)
                for number in range(passes):
                    # The last two passes share their rows, since one row alone is bound by the sums' latency.
                    count = min(_LATER_ROWS if number else _FIRST_ROWS, height - row)
                    count = (height - row + 1) // 2 if number and number == passes - 2 else count
                    inputs = advance(x, (top + row) * depth + start)
                    target = advance(sums, (tile * height + row) * LANES)
                    addend, addend_stride = (target, LANES) if start else (nothing, 0)
                    work = (count, length, inputs, depth, copy, addend, addend_stride, target, ahead, stride, pace)
                    if number:
                        unpacked_tile(form, work)
                    else:
                        unpacking_tile(form, scaling, int(passes > 1), work, source)
                    row, ahead = row + count, advance(ahead, length * bits // 8 * pace // 64)
                for row in range(height if bits < 16 and scaling == UNSCALED and last_piece else 0):
                    place = (tile * height + row) * LANES
                    store(sums, place, load(sums, place) * load(scales, 0))
                tile, start = next_tile, next_start
            _finish(args, sums, top, height, left, width)

    dots.__name__ = f"dots_{form}_{scale_form}_{scaling}"  # each has its own cache file and symbols
    return compile_kernel(dots)


@compiled
def _finish(args: Any, sums: Any, top: int, height: int, left: int, width: int) -> None:
    """From `sums`, `[tiles, height, LANES]`, to the output, with the bias."""
    line, biases, tile_starts = scratch(_LINE, FP32), scratch(_LINE, FP32), scratch(LANES, INT64)
    run, whole = width // LANES, width // LANES * LANES
    for tile in range(LANES):
        tile_starts[tile] = tile * height * LANES
    for column in range(width if args[3] else 0):
        biases[column] = read_any(args[3], args[9], left + column)
    for row in range(height):
        # Backwards, so that what the last square writes past a run's end is then replaced.
        for tile in range((run + width - whole - 1) // LANES * LANES, -1, -LANES):
            transpose_tile(advance(sums, (tile * height + row) * LANES), tile_starts, advance(line, tile), run)
        out = advance(pointer(args[4], FP32), (top + row) * args[6] + left)
        for column in range(0, whole, LANES):
            store(out, column, load(line, column) + load(biases, column) if args[3] else load(line, column))
        for column in range(whole, width):
            out[column] = line[column] + biases[column] if args[3] else line[column]
