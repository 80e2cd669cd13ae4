"""The matrix tiles that do all heavy arithmetic, unrolled so that their sums stay in registers."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.cpu.packing import BAND, QUAD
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
        phi.add_incoming(later, builder.block)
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


def _repeat_quad(builder: Any, address: Any, element: Any, quad: int, loaded: dict[Any, Any]) -> Any:
    """That quad of the weights at `address`, in every quad of a vector. Half precision is `loaded` two at a time."""
    if element == types.float32:
        values = emit_load(builder, builder.gep(address, [I64(quad * QUAD)]), element, QUAD)
        return emit_pick(builder, values, values, [*range(QUAD)] * BAND)
    first, shorts = quad // 2 * 2 * QUAD, ir.VectorType(ir.IntType(16), 2 * QUAD).as_pointer()
    if (address, first) not in loaded:
        loaded[address, first] = builder.load(builder.bitcast(builder.gep(address, [I64(first)]), shorts), align=1)
    pair = loaded[address, first]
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


def _opaque(builder: Any, value: Any) -> Any:
    """`value`, with nothing known about it. LLVM would rewrite a loop's addresses into more than registers hold."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


class _Rows:
    """Addresses of rows a `stride` apart, as x86 forms them for free from a pointer to every fourth."""

    def __init__(self, builder: Any, stride: Any) -> None:
        self._builder = builder
        self._offsets = [I64(0), *(_opaque(builder, builder.mul(stride, I64(row))) for row in range(1, 4))]

    def at(self, pointers: list[Any], row: int) -> Any:
        return self._builder.gep(pointers[row // 4], [self._offsets[row % 4]])


def _prefetch(builder: Any, address: Any, near: bool = False) -> None:
    """Into L2, or if `near` into L1."""
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(3 if near else 2), I32(1)])  # for reading, as data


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

    No bands means one plain row of `x`, which takes fewer instructions but adds in another order. For each `STEP`
    of the depth it prefetches `DOT_COLUMNS` lines of `ahead`, `ahead_stride` apart, and moves on by `ahead_step`.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        bands, depth, x_start, x_stride, w_start, w_stride, out, out_stride, ahead, ahead_stride, ahead_step = args

        w_rows, x_rows = _Rows(builder, w_stride), _Rows(builder, builder.mul(x_stride, I64(BAND)))
        starts = [ahead, x_start, *(_at(builder, w_start, row, w_stride, I64(0)) for row in range(0, DOT_COLUMNS, 4))]
        back = builder.sub(ahead_step, builder.mul(ahead_stride, I64(DOT_COLUMNS - 1)))

        def step(_: Any, carried: list[Any]) -> list[Any]:
            places, sums = [_opaque(builder, place) for place in carried[: len(starts)]], carried[len(starts) :]
            columns = [w_rows.at(places[2:], column) for column in range(DOT_COLUMNS)]
            loaded: dict[Any, Any] = {}
            for quad in range(STEP // QUAD):
                for line in range(quad * DOT_COLUMNS // QUAD, (quad + 1) * DOT_COLUMNS // QUAD):
                    if line:
                        places[0] = builder.gep(places[0], [ahead_stride])
                    if line and line % 2 == 0:
                        places[0] = _opaque(builder, places[0])
                    _prefetch(builder, places[0], near=not count)
                if count:
                    addresses = [builder.gep(x_rows.at(places[1:], band), [I64(quad * LANES)]) for band in range(count)]
                    inputs = [emit_load(builder, address, types.float32) for address in addresses]
                elif quad % BAND == 0:
                    inputs = [emit_load(builder, builder.gep(places[1], [I64(quad * QUAD)]), types.float32)]
                else:
                    continue
                for column, address in enumerate(columns):
                    if count:
                        # The largest tile has no registers to keep loaded weights in.
                        weights = _repeat_quad(builder, address, w.dtype, quad, loaded if count < DOT_BANDS else {})
                    else:
                        weights = emit_load(builder, builder.gep(address, [I64(quad * QUAD)]), w.dtype)
                    for band, values in enumerate(inputs):
                        which = band * DOT_COLUMNS + column
                        sums[which] = _pin(builder, emit_fma(builder, values, weights, sums[which]))
            strides = [back, I64(STEP * BAND if count else STEP), *[I64(STEP)] * (DOT_COLUMNS // 4)]
            return [builder.gep(place, [stride]) for place, stride in zip(places, strides, strict=True)] + sums

        steps = builder.udiv(depth, I64(STEP))
        for count in _cases(builder, bands, range(DOT_BANDS + 1)):
            sums = _accumulate(builder, steps, starts + [_ZERO] * (max(count, 1) * DOT_COLUMNS), step)[len(starts) :]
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


@intrinsic
def transpose_tile(_: Any, source: Any, rows: Any, out: Any, out_stride: Any) -> Any:
    """`out[:LANES, :LANES]` becomes the transpose of the vectors at `source[rows[:LANES]]`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        start, rows, out, out_stride = args
        offsets, half = [builder.load(builder.gep(rows, [I64(row)])) for row in range(LANES)], LANES // 2
        vectors = [emit_load(builder, builder.gep(start, [offset]), source.dtype) for offset in offsets]
        for _ in range(LANES.bit_length() - 1):
            vectors = [
                emit_pick(builder, a, b, (first + lane // 2 + lane % 2 * LANES for lane in range(LANES)))
                for a, b in zip(vectors[:half], vectors[half:], strict=True)
                for first in (0, half)
            ]
        for row, vector in enumerate(vectors):
            emit_store(builder, _at(builder, out, row, out_stride, I64(0)), vector)

    return types.void(source, types.CPointer(types.int64), _FP32_POINTER, types.int64), emit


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
    ahead: Any,
    ahead_rows: Any,
    fetches: Any,
) -> Any:
    """`out[:rows, :OUTER_VECTORS * LANES] = a[:rows, :depth] @ b[:depth]`, or `+=` with a constant `add`.

    Vector `v` of `b`'s row `k` is at `b_rows[k] + b_columns[v]`, so a tile can span pages either way. If it
    `fetches`, it prefetches those columns of `ahead_rows` of `ahead`.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, depth, a_start, a_stride, b_start, b_rows, b_columns, out, out_stride, _, ahead, ahead_rows, fetches = (
            args
        )
        columns = [builder.load(builder.gep(b_columns, [I64(v)])) for v in range(OUTER_VECTORS)]

        def row_of(start: Any, offsets: Any, index: Any) -> list[Any]:
            row = builder.gep(start, [builder.load(builder.gep(offsets, [index]))])
            return [builder.gep(row, [column]) for column in columns]

        def step(index: Any, sums: list[Any]) -> list[Any]:
            with builder.if_then(fetches):
                for address in row_of(ahead, ahead_rows, index):
                    _prefetch(builder, address)
            vectors = [emit_load(builder, address, b.dtype) for address in row_of(b_start, b_rows, index)]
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
    return types.void(
        number,
        number,
        _FP32_POINTER,
        number,
        b,
        offsets,
        offsets,
        _FP32_POINTER,
        number,
        add,
        b,
        offsets,
        types.boolean,
    ), emit
