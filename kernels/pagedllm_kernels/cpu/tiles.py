"""The two matrix tiles that do all heavy arithmetic, unrolled so that their sums stay in registers."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import FLOAT, I32, I64, LANES, VECTOR, emit_fma, emit_load, emit_splat, emit_store

# AVX-512 has 32 vector registers and AVX2 has 16. Three quarters of them hold sums.
DOT_ROWS, DOT_COLUMNS = (4, 6) if LANES == 16 else (3, 4)
OUTER_ROWS, OUTER_VECTORS = (6, 4) if LANES == 16 else (6, 2)

_FP32_POINTER = types.CPointer(types.float32)
_ZERO = ir.Constant(VECTOR, [0.0] * LANES)


def _cases(builder: Any, rows: Any, most: int) -> Iterator[int]:
    """Emit the loop's body once for each count up to `most`, and a jump to the one that `rows` names."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for count in range(1, most + 1):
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


def _pick(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """Each vector's total, in order, `LANES` to a vector. Merging pairs takes one addition a vector."""
    for bit in reversed(range(LANES.bit_length() - 1)):
        low = [index for index in range(2 * LANES) if not index & (1 << bit)]
        high = [index | (1 << bit) for index in low]
        pairs = zip(vectors[::2], [*vectors[1::2], _ZERO], strict=False)
        vectors = [builder.fadd(_pick(builder, a, b, low), _pick(builder, a, b, high)) for a, b in pairs]
    return vectors


def _prefetch(builder: Any, address: Any) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(3), I32(1)])  # for reading, into L1, as data


@intrinsic(prefer_literal=True)
def dot_tile(
    _: Any,
    rows: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    w: Any,
    w_stride: Any,
    out: Any,
    out_stride: Any,
    ahead: Any,
    ahead_stride: Any,
    ahead_rows: Any,
) -> Any:
    """`out[:rows, :DOT_COLUMNS] += x[:rows, :depth] @ w[:DOT_COLUMNS, :depth].T`; `LANES` divides `depth`.

    Meanwhile it prefetches `ahead[:ahead_rows, :depth]`, for a constant `ahead_rows`.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, depth, x_start, x_stride, w_start, w_stride, out, out_stride, ahead, ahead_stride, _ = args

        def step(number: Any, sums: list[Any]) -> list[Any]:
            index = builder.mul(number, I64(LANES))
            for row in range(ahead_rows.literal_value):
                _prefetch(builder, _at(builder, ahead, row, ahead_stride, index))
            inputs = [
                emit_load(builder, _at(builder, x_start, row, x_stride, index), types.float32)
                for row in range(len(sums) // DOT_COLUMNS)
            ]
            updated = list(sums)
            for column in range(DOT_COLUMNS):
                weights = emit_load(builder, _at(builder, w_start, column, w_stride, index), w.dtype)
                for row, values in enumerate(inputs):
                    place = row * DOT_COLUMNS + column
                    updated[place] = emit_fma(builder, values, weights, sums[place])
            return updated

        steps = builder.udiv(depth, I64(LANES))
        for count in _cases(builder, rows, DOT_ROWS):
            totals = _totals(builder, _accumulate(builder, steps, [_ZERO] * (count * DOT_COLUMNS), step))
            for row in range(count):
                vector, first = divmod(row * DOT_COLUMNS, LANES)
                result = _pick(
                    builder, totals[vector], [*totals, _ZERO][vector + 1], list(range(first, first + DOT_COLUMNS))
                )
                target = _at(builder, out, row, out_stride, I64(0))
                held = builder.load(builder.bitcast(target, ir.VectorType(FLOAT, DOT_COLUMNS).as_pointer()), align=1)
                emit_store(builder, target, builder.fadd(held, result))

    number = types.int64
    return types.void(
        number, number, _FP32_POINTER, number, w, number, _FP32_POINTER, number, ahead, number, ahead_rows
    ), emit


@intrinsic
def outer_tile(
    _: Any,
    rows: Any,
    depth: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    b_offsets: Any,
    b_stride: Any,
    out: Any,
    out_stride: Any,
) -> Any:
    """`out[:rows, :OUTER_VECTORS * LANES] += a[:rows, :depth] @ b[:depth]`.

    Vector `v` of `b`'s row `k` is at `b_offsets[v] + k * b_stride`, so a tile can span pages.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        rows, depth, a_start, a_stride, b_start, b_offsets, b_stride, out, out_stride = args
        columns = [builder.gep(b_start, [builder.load(builder.gep(b_offsets, [I64(v)]))]) for v in range(OUTER_VECTORS)]

        def step(index: Any, sums: list[Any]) -> list[Any]:
            offset = builder.mul(index, b_stride)
            vectors = [emit_load(builder, builder.gep(column, [offset]), b.dtype) for column in columns]
            updated: list[Any] = []
            for row in range(len(sums) // OUTER_VECTORS):
                factor = emit_splat(builder, builder.load(_at(builder, a_start, row, a_stride, index)))
                updated += [
                    emit_fma(builder, factor, vectors[v], sums[row * OUTER_VECTORS + v]) for v in range(OUTER_VECTORS)
                ]
            return updated

        for count in _cases(builder, rows, OUTER_ROWS):
            targets = [
                _at(builder, out, row, out_stride, I64(v * LANES)) for row in range(count) for v in range(OUTER_VECTORS)
            ]
            held = [emit_load(builder, target, types.float32) for target in targets]
            for target, result in zip(targets, _accumulate(builder, depth, held, step), strict=True):
                emit_store(builder, target, result)

    number = types.int64
    offsets = types.CPointer(number)
    return types.void(number, number, _FP32_POINTER, number, b, offsets, number, _FP32_POINTER, number), emit
