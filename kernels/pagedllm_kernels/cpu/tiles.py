"""The two matrix tiles that do all heavy arithmetic, unrolled so that their sums stay in registers."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.cpu.packing import BAND, QUAD, emit_load_packed
from pagedllm_kernels.cpu.simd import (
    I32,
    I64,
    IS_X86,
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_pick,
    emit_splat,
    emit_store,
)

# AVX-512 has 32 vector registers and AVX2 has 16. Three quarters of them hold sums.
DOT_BANDS, DOT_COLUMNS = (3, 8) if LANES == 16 else (3, 4)
OUTER_ROWS, OUTER_VECTORS = (6, 4) if LANES == 16 else (6, 2)
STEP = 16

_FP32_POINTER = types.CPointer(types.float32)
_ZERO = ir.Constant(VECTOR, [0.0] * LANES)


def _cases(builder: Any, rows: Any, counts: range) -> Iterator[int]:
    """Emit the loop's body once for each of `counts`, and a jump to the one that `rows` names."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in counts:
        block = builder.append_basic_block()
        switch.add_case(I64(count), block)
        builder.position_at_end(block)
        yield count
        builder.branch(done)
    builder.position_at_end(done)


def _accumulate(builder: Any, steps: Any, initial: list[Any], body: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
    """Emit `for step in range(steps): sums = body(step, sums)`, for `steps` of at least one."""
    before = builder.block
    loop, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    carried = [builder.phi(value.type) for value in [I64(0), *initial]]
    sums = body(carried[0], carried[1:])
    following = builder.add(carried[0], I64(1))
    for phi, first, later in zip(carried, [I64(0), *initial], [following, *sums], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, loop)
    builder.cbranch(builder.icmp_signed("<", following, steps), loop, after)
    builder.position_at_end(after)
    return sums


def _at(builder: Any, start: Any, row: int, stride: Any, index: Any) -> Any:
    return builder.gep(builder.gep(start, [builder.mul(I64(row), stride)]), [index])


def _add_quads(builder: Any, vectors: list[Any]) -> Any:
    """In each quad of lanes, the totals of that quad of four vectors."""
    for low in ((0, LANES, 1, LANES + 1), (0, 1, LANES, LANES + 1)):
        lanes = [quad + lane for quad in range(0, LANES, QUAD) for lane in low]
        vectors = [
            builder.fadd(emit_pick(builder, a, b, lanes), emit_pick(builder, a, b, [lane + 2 for lane in lanes]))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _repeat_quads(builder: Any, address: Any, element: Any, quad: int) -> Any:
    """That quad of the weights at `address`, in every quad of a vector."""
    if element == types.float32:
        values = emit_load(builder, builder.gep(address, [I64(quad * QUAD)]), element, QUAD)
        return emit_pick(builder, values, values, [*range(QUAD)] * BAND)
    shorts = ir.VectorType(ir.IntType(16), 2 * QUAD)
    pair = builder.load(
        builder.bitcast(builder.gep(address, [I64(quad // 2 * 2 * QUAD)]), shorts.as_pointer()), align=1
    )
    lanes = [quad % 2 * QUAD + lane for lane in range(QUAD)]
    if element == types.int16:
        halves = builder.bitcast(emit_pick(builder, pair, pair, lanes * BAND), ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(halves, VECTOR)
    wide = emit_pick(builder, pair, pair, [*range(2 * QUAD)] * BAND)
    zeros = ir.Constant(wide.type, [0] * 2 * LANES)
    order = [part + 2 * QUAD * band + lane for band in range(BAND) for lane in lanes for part in (0, 2 * LANES)]
    return builder.bitcast(emit_pick(builder, zeros, wide, order), VECTOR)


def _pin(builder: Any, value: Any) -> Any:
    """`value`, computed before any later load. LLVM would start a loop with all of its loads, and spill them."""
    if not IS_X86:
        return value
    return builder.asm(ir.FunctionType(VECTOR, [VECTOR]), "", "=v,0,~{memory}", [value], side_effect=True)


def _prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(2), I32(1)])  # for reading, into L2, as data


@intrinsic
def dot_tile(
    _: Any,
    bands: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    w: Any,
    w_stride: Any,
    out: Any,
    out_stride: Any,
    ahead: Any,
    ahead_stride: Any,
    ahead_step: Any,
) -> Any:
    """`out[:, :DOT_COLUMNS] += x[:, :depth] @ w[:DOT_COLUMNS, :depth].T`, for so many bands of packed `x` and `out`.

    No bands means the first row alone, which takes fewer instructions but adds in another order. For each `STEP`
    of the depth it prefetches `DOT_COLUMNS` lines of `ahead`, `ahead_stride` apart, and moves on by `ahead_step`.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        bands, depth, x_start, x_stride, w_start, w_stride, out, out_stride, ahead, ahead_stride, ahead_step = args

        def step(number: Any, sums: list[Any]) -> list[Any]:
            index, sums = builder.mul(number, I64(STEP)), list(sums)
            for quad in range(STEP // QUAD):
                for line in range(quad * DOT_COLUMNS // QUAD, (quad + 1) * DOT_COLUMNS // QUAD):
                    _prefetch(builder, _at(builder, ahead, line, ahead_stride, builder.mul(number, ahead_step)))
                place = builder.add(builder.mul(index, I64(BAND)), I64(quad * LANES))
                inputs = [
                    emit_load(builder, _at(builder, x_start, band * BAND, x_stride, place), types.float32)
                    for band in range(len(sums) // DOT_COLUMNS)
                ]
                for column in range(DOT_COLUMNS):
                    weights = _repeat_quads(builder, _at(builder, w_start, column, w_stride, index), w.dtype, quad)
                    for band, values in enumerate(inputs):
                        which = band * DOT_COLUMNS + column
                        sums[which] = _pin(builder, emit_fma(builder, values, weights, sums[which]))
            return sums

        def lone_step(number: Any, sums: list[Any]) -> list[Any]:
            for line in range(DOT_COLUMNS):
                _prefetch(builder, _at(builder, ahead, line, ahead_stride, builder.mul(number, ahead_step)))
            for offset in range(0, STEP, LANES):
                index = builder.add(builder.mul(number, I64(STEP)), I64(offset))
                values = emit_load_packed(builder, x_start, I64(0), x_stride, index)
                sums = [
                    emit_fma(
                        builder,
                        values,
                        emit_load(builder, _at(builder, w_start, column, w_stride, index), w.dtype),
                        held,
                    )
                    for column, held in enumerate(sums)
                ]
            return sums

        steps = builder.udiv(depth, I64(STEP))
        for count in _cases(builder, bands, range(DOT_BANDS + 1)):
            sums = _accumulate(builder, steps, [_ZERO] * (max(count, 1) * DOT_COLUMNS), step if count else lone_step)
            for first in range(0, len(sums), QUAD):
                band, column = divmod(first, DOT_COLUMNS)
                target = _at(builder, out, band * BAND, out_stride, I64(column * BAND))
                totals = _add_quads(builder, sums[first : first + QUAD])
                for bit in range(0 if count else BAND.bit_length() - 1):
                    totals = builder.fadd(
                        totals, emit_pick(builder, totals, totals, (lane ^ QUAD << bit for lane in range(LANES)))
                    )
                emit_store(builder, target, builder.fadd(emit_load(builder, target, types.float32), totals))

    number = types.int64
    return types.void(
        number, number, _FP32_POINTER, number, w, number, _FP32_POINTER, number, ahead, number, number
    ), emit


@intrinsic(prefer_literal=True)
def outer_tile(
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
    add: Any,
) -> Any:
    """`out[:rows, :OUTER_VECTORS * LANES] = a[:rows, :depth] @ b[:depth]`, or `+=` with a constant `add`.

    Vector `v` of `b`'s row `k` is at `b_rows[k] + b_columns[v]`, so a tile can span pages either way.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, depth, a_start, a_stride, b_start, b_rows, b_columns, out, out_stride, _ = args
        columns = [builder.gep(b_start, [builder.load(builder.gep(b_columns, [I64(v)]))]) for v in range(OUTER_VECTORS)]

        def step(index: Any, sums: list[Any]) -> list[Any]:
            offset = builder.load(builder.gep(b_rows, [index]))
            vectors = [emit_load(builder, builder.gep(column, [offset]), b.dtype) for column in columns]
            updated: list[Any] = []
            for row in range(len(sums) // OUTER_VECTORS):
                factor = emit_splat(builder, builder.load(_at(builder, a_start, row, a_stride, index)))
                updated += [
                    _pin(builder, emit_fma(builder, factor, vectors[v], sums[row * OUTER_VECTORS + v]))
                    for v in range(OUTER_VECTORS)
                ]
            return updated

        for count in _cases(builder, rows, range(1, OUTER_ROWS + 1)):
            targets = [
                _at(builder, out, row, out_stride, I64(v * LANES)) for row in range(count) for v in range(OUTER_VECTORS)
            ]
            held = [emit_load(builder, target, types.float32) if add.literal_value else _ZERO for target in targets]
            for target, result in zip(targets, _accumulate(builder, depth, held, step), strict=True):
                emit_store(builder, target, result)

    number = types.int64
    offsets = types.CPointer(number)
    return types.void(number, number, _FP32_POINTER, number, b, offsets, offsets, _FP32_POINTER, number, add), emit
