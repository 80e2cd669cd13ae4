"""The tile of attention's two products. It is wide, since in decode few rows read each key and value."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import I64, LANES, VECTOR, emit_fma, emit_load, emit_splat, emit_store
from pagedllm_kernels.cpu.tiles import OUTER_ROWS, OUTER_VECTORS, emit_accumulate, emit_cases, emit_pin, emit_prefetch

VECTORS = 4
ROWS = OUTER_ROWS * OUTER_VECTORS // VECTORS  # as many sums as the registers hold
WIDTH = VECTORS * LANES
STRIP = 16  # so many tokens, from a multiple of it on, lie in one page
STRIPS = WIDTH // STRIP


@intrinsic
def prefetch(_: Any, start: Any, index: Any) -> Any:
    return types.void(start, types.int64), lambda _, builder, __, args: emit_prefetch(
        builder, builder.gep(args[0], [args[1]])
    )


@intrinsic
def tile(
    _: Any,
    rows: Any,
    depth: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    b_rows: Any,
    b_columns: Any,
    out: Any,
    out_stride: Any,
    keeps: Any,
    ahead: Any,
    ahead_starts: Any,
    ahead_step: Any,
) -> Any:
    """`out[:rows, :WIDTH] = a[:rows, :depth] @ b[:depth]`, added to `keeps[:rows, None] * out` unless that is None.

    Each sum takes its terms in order, so its bits depend on neither the other rows nor any terms that are zero.
    Vector `v` of `b`'s row `k` is at `b_rows[k] + b_columns[v]`, so a tile can span pages either way. Meanwhile it
    prefetches `ahead`, from each of `ahead_starts[:STRIPS]` on, `ahead_step` further for each `k`.
    """
    is_fresh = keeps == types.none

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, depth, a, a_stride, b_start, b_rows, b_columns, out, out_stride, keeps, ahead, ahead_starts, step = args

        def item(start: Any, index: Any) -> Any:
            return builder.load(builder.gep(start, [index]))

        def row_of(start: Any, row: int, stride: Any) -> Any:
            return builder.gep(start, [builder.mul(I64(row), stride)])

        columns = [builder.gep(b_start, [item(b_columns, I64(vector))]) for vector in range(VECTORS)]
        streams = [builder.gep(ahead, [item(ahead_starts, I64(strip))]) for strip in range(STRIPS)]

        def add_terms(index: Any, sums: list[Any]) -> list[Any]:
            for stream in streams:
                emit_prefetch(builder, builder.gep(stream, [builder.mul(index, step)]))
            factors = [
                emit_splat(builder, item(row_of(a, row, a_stride), index)) for row in range(len(sums) // VECTORS)
            ]
            offset, sums = item(b_rows, index), list(sums)
            for vector, column in enumerate(columns):
                values = emit_load(builder, builder.gep(column, [offset]), b.dtype)
                for which, factor in zip(range(vector, len(sums), VECTORS), factors, strict=True):
                    sums[which] = emit_pin(builder, emit_fma(builder, factor, values, sums[which]))
            return sums

        def kept(target: Any, row: int) -> Any:
            if is_fresh:
                return ir.Constant(VECTOR, [0.0] * LANES)
            return builder.fmul(emit_load(builder, target, types.float32), emit_splat(builder, item(keeps, I64(row))))

        for count in emit_cases(builder, rows, range(1, ROWS + 1)):
            starts = [row_of(out, row, out_stride) for row in range(count)]
            targets = [builder.gep(start, [I64(index)]) for start in starts for index in range(0, WIDTH, LANES)]
            held = [kept(target, which // VECTORS) for which, target in enumerate(targets)]
            for target, result in zip(targets, emit_accumulate(builder, depth, held, add_terms), strict=True):
                emit_store(builder, target, result)

    number, floats, offsets = types.int64, types.CPointer(types.float32), types.CPointer(types.int64)
    return types.void(
        number, number, floats, number, b, offsets, offsets, floats, number, keeps, ahead, offsets, number
    ), emit
