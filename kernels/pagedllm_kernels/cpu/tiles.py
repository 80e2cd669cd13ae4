"""Matrix tiles, unrolled so that their sums stay in registers, and the means to write them."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import (
    I32,
    I64,
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_pick,
    emit_splat,
    emit_store,
)
from pagedllm_kernels.cpu.units import UNIT

OUTER_ROWS, OUTER_VECTORS = UNIT.outer

_FP32_POINTER = types.CPointer(types.float32)
_ZERO = ir.Constant(VECTOR, [0.0] * LANES)


def emit_cases(builder: Any, rows: Any, counts: range) -> Iterator[int]:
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


def emit_accumulate(
    builder: Any, steps: Any, initial: list[Any], body: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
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


def emit_pin(builder: Any, value: Any) -> Any:
    """`value`, computed before any later load. LLVM would start a loop with all of its loads, and spill them."""
    if not UNIT.pins:
        return value
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0,~{memory}", [value], side_effect=True)


def emit_opaque(builder: Any, value: Any) -> Any:
    """`value`, with nothing known about it. LLVM would rewrite a loop's addresses into more than registers hold."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def emit_prefetch(builder: Any, address: Any, once: bool = False) -> None:
    """Into L2. What is read only `once` is marked as the first to leave the caches."""
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(0 if once else 2), I32(1)])  # for reading, as data


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(args[0], ir.IntType(8).as_pointer()))

    return types.void(types.int64), emit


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
                    emit_prefetch(builder, address)
            vectors = [emit_load(builder, address, b.dtype) for address in row_of(b_start, b_rows, index)]
            updated: list[Any] = []
            for row in range(len(sums) // OUTER_VECTORS):
                factor = emit_splat(builder, builder.load(_at(builder, a_start, row, a_stride, index)))
                updated += [
                    emit_pin(builder, emit_fma(builder, factor, vectors[v], sums[row * OUTER_VECTORS + v]))
                    for v in range(OUTER_VECTORS)
                ]
            return updated

        for count in emit_cases(builder, rows, range(1, OUTER_ROWS + 1)):
            targets = [
                _at(builder, out, row, out_stride, I64(v * LANES)) for row in range(count) for v in range(OUTER_VECTORS)
            ]
            held = [emit_load(builder, target, types.float32) if add.literal_value else _ZERO for target in targets]
            for target, result in zip(targets, emit_accumulate(builder, depth, held, step), strict=True):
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
