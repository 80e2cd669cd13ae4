"""The product on AMX. The weights are its first operand, which lets it read dense ones where they lie.

A task takes a panel of rows through a span of columns, a *block* of weights at a time: 32 columns by one piece of the
depth. Meanwhile it prefetches the next block. Each sum takes the same steps of 32 in the same order, and is stored and
loaded again without rounding. So a row's bits depend neither on the other rows nor on how the work is cut.
"""

import functools
from typing import Any

import numpy as np

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.amx_tiles import (
    load_tile,
    multiply_tiles,
    release_tiles,
    store_tile,
    stream_tile,
    take_tiles,
    zero_tile,
)
from pagedllm_kernels.cpu.amx_weights import COLUMNS, look_up, scale_bytes, scaled_table, turn_step
from pagedllm_kernels.cpu.attention_tile import prefetch
from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.operands import Place, read_any, typed
from pagedllm_kernels.cpu.pairs import STEP
from pagedllm_kernels.cpu.scales import scale_arguments, scale_kind, unpack_scales
from pagedllm_kernels.cpu.simd import FP32, INT64, LANES, advance, compiled, load, parts, pointer, scratch, store
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import transpose_tile
from pagedllm_kernels.cpu.unpacking import FORMATS, form_of

_UINT8 = np.uint8(0)
_ROWS = 2 * LANES  # of a pass through a block, which has four tiles of sums
_TILE, _LINE = LANES * LANES, 64
_PANEL, _SUMS = 256, 256 * 256
_PIECE, _COPIED_PIECE = 2048, 512  # a copy should stay in L1
_COPY, _SCALES = COLUMNS * _COPIED_PIECE // 2, LANES * (_COPIED_PIECE // STEP + 1)
_CACHED_INPUTS = 512 * 1024  # so many stay in L2 while the weights pass through it
_TASK_BYTES, _TASKS_PER_THREAD = 256 * 1024, 16
_STREAMS = 4  # one core gets more from memory through several


def amx_op(part: Linear, x: Argument, out: Argument, rows: Argument, threads: Argument, place: Place) -> Op:
    """`dot_op` for packed `x`."""
    bias, bias_dtype = typed(part.bias, place)
    arguments = (x, place(part.weight), bias, out, rows, *part.shape, threads, bias_dtype)
    if (kind := part.quantisation) is None:
        return Op(_kernel(form_of(part), 0, 0, part.transposed), arguments)
    kernel = _kernel(form_of(part), scale_kind(kind), int(kind.zeros is not None), False)
    return Op(kernel, (*arguments, *scale_arguments(kind, place)))


@functools.cache
def _kernel(form: int, scale_form: int, has_zeros: int, transposed: bool) -> Any:
    bits = FORMATS[form].bits
    copies = transposed or bits < 16

    def amx(args: Any) -> None:
        x, weight = pointer(args[1], FP32), pointer(args[2], _UINT8)
        rows, columns, depth, threads = args[5], args[6], args[7], args[8]
        sums, copy = scratch(_SUMS, FP32), scratch(_COPY, FP32)
        scales, zeros, about_scales = scratch(_SCALES, FP32), scratch(_SCALES, FP32), advance(args, 10)
        # In bytes: between two lines of weights, two columns, and two steps of the depth.
        pitch = (columns if transposed else depth) * bits // 8
        across, down = (2, STEP * pitch) if transposed else (pitch, STEP * bits // 8)

        panels = max(parts(rows, _PANEL), 1)
        panel = max(parts(rows, panels * _ROWS), 1) * _ROWS
        # Weights stream best in the order in which they lie, but then all of a panel's depth must stay in cache.
        in_order = not transposed and (panel * depth <= _CACHED_INPUTS or panel == _ROWS)
        most = 2 * STEP if transposed and panel == _ROWS else _COPIED_PIECE if copies or not in_order else _PIECE
        piece = parts(depth, parts(depth, most) * STEP) * STEP
        each = parts(rows, _ROWS) * columns * depth * 2 // (threads * _TASK_BYTES)
        spans = parts(threads * min(max(each, 1), _TASKS_PER_THREAD if in_order else 2), panels)
        span = parts(columns, spans * COLUMNS) * COLUMNS
        span = span if in_order else min(span, _SUMS // (panel * COLUMNS) * COLUMNS)
        spans = parts(columns, span)

        task = claim(args)
        if not rows or task >= panels * spans:
            return
        take_tiles()
        while task < panels * spans:
            top, first = task // spans * panel, task % spans * span
            height, blocks = min(panel, rows - top), parts(min(span, columns - first), COLUMNS)
            block, start, ended = 0, 0, False
            while not ended:
                length, last_piece, last_block = min(piece, depth - start), start + piece >= depth, block + 1 == blocks
                if in_order:
                    next_block, next_start = (block + 1, 0) if last_piece else (block, start + piece)
                else:
                    next_block, next_start = (0, start + piece) if last_block else (block + 1, start)
                # A block that would pass the last column ends on it, and so computes some columns again.
                left, next_left = min(first + block * COLUMNS, columns - COLUMNS), first + next_block * COLUMNS
                if ended := last_piece and last_block:
                    task = claim(args)  # as late as prefetching allows, which keeps the threads level
                    next_left, next_start = (task % spans * span, 0) if task < panels * spans else (left, start)
                weights = advance(weight, left * across + start // STEP * down)
                ahead = advance(weight, next_left * across + next_start // STEP * down)
                lines, size = (length, _LINE) if transposed else (COLUMNS, length * bits // 8)
                fetch = scratch(_FETCH, INT64)
                _begin_fetch(
                    fetch,
                    lines,
                    size,
                    pitch,
                    parts(height, _ROWS) * length // STEP if panel > _ROWS or not copies else COLUMNS,
                )

                if transposed:
                    for step in range(length // STEP):
                        turn_step(advance(weights, step * down), pitch, advance(copy, step * 2 * _TILE))
                if bits < 16:
                    group, table = about_scales[0], pointer(about_scales[1], FP32)
                    groups = start // group, (start + length - 1) // group + 1
                    for column in range(COLUMNS):
                        if not column % LANES:
                            unpack_scales(
                                form, scale_form, has_zeros, about_scales, left + column, 1, groups, scales, zeros
                            )
                        if panel == _ROWS:
                            _fetch_some(fetch, ahead)
                        codes, target = advance(weights, column * pitch), advance(copy, column * LANES)
                        done, place, end = 0, column % LANES, (groups[0] + 1) * group - start
                        while done < length:
                            scale, zero = scales[place], zeros[place] if has_zeros else FP32
                            values = scaled_table(form, table, scale, zero) if bits == 4 else load(scales, 0)
                            while done < min(end, length):
                                at = advance(codes, done * bits // 8)
                                pairs = (
                                    look_up(form, at, values)
                                    if bits == 4
                                    else scale_bytes(form, has_zeros, at, scale, zero)
                                )
                                store(target, done * LANES, pairs)
                                done += STEP
                            place, end = place + LANES, end + group
                source = (pointer(copy, _UINT8), _LINE, COLUMNS * _LINE) if copies else (weights, pitch, _LINE)
                held = advance(sums, 0 if in_order else block * COLUMNS * panel)
                for row in range(0, height, _ROWS):
                    inputs, target = advance(x, (top + row) * depth // 2), advance(held, row * COLUMNS)
                    _pass(source, inputs, min(_ROWS, height - row), depth, start, length, target, fetch, ahead)
                if last_piece:
                    _finish(args, held, top, height, left)
                block, start = next_block, next_start
        release_tiles()

    amx.__name__ = f"amx_{form}_{scale_form}_{has_zeros}_{transposed}"  # each has its own cache file and symbols
    return compile_kernel(amx)


# The state of a block's prefetch, which goes through `_STREAMS` equal runs of its lines at once.
_PLACE, _LINE_END, _END, _SIZE, _PITCH, _APART, _PACE, _FETCH = range(8)


@compiled
def _begin_fetch(fetch: Any, lines: int, size: int, pitch: int, turns: int) -> None:
    """Of so many `lines` of `size` bytes, in so many calls of `_fetch_some`."""
    fetch[_PLACE], fetch[_LINE_END], fetch[_SIZE], fetch[_PITCH] = 0, size, size, pitch
    fetch[_APART] = fetch[_END] = lines // _STREAMS * pitch
    fetch[_PACE] = parts(lines // _STREAMS * parts(size, _LINE), turns)


@compiled
def _fetch_some(fetch: Any, ahead: Any) -> None:
    place, line_end = fetch[_PLACE], fetch[_LINE_END]
    for _ in range(fetch[_PACE]):
        if place >= fetch[_END]:
            break
        for stream in range(_STREAMS):
            prefetch(ahead, place + stream * fetch[_APART])
        place += _LINE
        if place >= line_end:
            line_end += fetch[_PITCH]
            place = line_end - fetch[_SIZE]
    fetch[_PLACE], fetch[_LINE_END] = place, line_end


@compiled
def _pass(
    source: Any, inputs: Any, rows: int, depth: int, start: int, length: int, sums: Any, fetch: Any, ahead: Any
) -> None:
    """Add a block's products to four tiles of `sums`, each `[columns, rows]`: two for each 16 of the `rows`.

    With fewer than 16, a line of inputs runs on into the next. That gives sums of junk, which no one reads.
    """
    weights, stride, move = source
    low, high = min(rows, LANES), rows - LANES
    lower, upper = advance(inputs, start // 2 * low), advance(inputs, LANES * depth // 2 + start // 2 * high)
    if start:
        load_tile(0, sums, _LINE)
        load_tile(1, advance(sums, _TILE), _LINE)
    else:
        zero_tile(0)
        zero_tile(1)
    if high > 0 and start:
        load_tile(2, advance(sums, 2 * _TILE), _LINE)
        load_tile(3, advance(sums, 3 * _TILE), _LINE)
    elif high > 0:
        zero_tile(2)
        zero_tile(3)
    for step in range(length // STEP):
        _fetch_some(fetch, ahead)
        stream_tile(6, advance(lower, step * LANES * low), 4 * low)
        load_tile(4, advance(weights, step * move), stride)
        multiply_tiles(0, 4, 6)
        load_tile(5, advance(weights, step * move + LANES * stride), stride)
        multiply_tiles(1, 5, 6)
        if high > 0:
            stream_tile(7, advance(upper, step * LANES * high), 4 * high)
            multiply_tiles(2, 4, 7)
            multiply_tiles(3, 5, 7)
    store_tile(0, sums, _LINE)
    store_tile(1, advance(sums, _TILE), _LINE)
    if high > 0:
        store_tile(2, advance(sums, 2 * _TILE), _LINE)
        store_tile(3, advance(sums, 3 * _TILE), _LINE)


@compiled
def _finish(args: Any, sums: Any, top: int, height: int, left: int) -> None:
    """From a block's tiles of `sums` to the output, with the bias."""
    turned, biases, starts = scratch(_TILE, FP32), scratch(COLUMNS, FP32), scratch(LANES, INT64)
    for line in range(LANES):
        starts[line] = line * LANES
    for column in range(COLUMNS if args[3] else 0):
        biases[column] = read_any(args[3], args[9], left + column)
    for first in range(0, height, LANES):
        for column in range(0, COLUMNS, LANES):
            transpose_tile(advance(sums, first * COLUMNS + column * LANES), starts, turned, LANES)
            out = advance(pointer(args[4], FP32), (top + first) * args[6] + left + column)
            for row in range(min(LANES, height - first)):
                totals = load(turned, row * LANES)
                store(out, row * args[6], totals + load(biases, column) if args[3] else totals)
