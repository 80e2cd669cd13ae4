"""Pointers and SIMD vectors for Numba, which has no bf16 or fp16 and vectorises only simple loops.

A pointer's type says what it points to: float32, uint16 for bf16, int16 for fp16, uint8 for fp8. A vector
is always `LANES` fp32 values, converted as it is loaded. Functions that take a `builder` emit LLVM IR; the
rest are called from compiled code.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from pagedllm_kernels.contract import FP8
from pagedllm_kernels.cpu.units import UNIT

LANES = UNIT.lanes
ELEMENTS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0), FP8: np.uint8(0)}
FP32, INT32, INT64 = np.float32(0), np.int32(0), np.int64(0)

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
_INTEGERS = ir.VectorType(I32, LANES)

compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"Vector{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


vector_type = _VectorType()


def _constant(value: float, kind: Any = VECTOR) -> Any:
    return ir.Constant(kind, [value] * LANES)


def emit_splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, _constant(0, _INTEGERS))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(VECTOR, [VECTOR] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{LANES}f32"), [a, b, c])


def emit_pick(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    """Those lanes of `a` and `b`, laid end to end."""
    picked = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(picked)), picked))


def emit_load(builder: Any, address: Any, element: Any, count: int = LANES) -> Any:
    def raw(kind: Any) -> Any:
        return builder.load(builder.bitcast(address, ir.VectorType(kind, count).as_pointer()), align=1)

    floats, integers = ir.VectorType(FLOAT, count), ir.VectorType(I32, count)
    if element == types.float32:
        return raw(FLOAT)
    if element == types.int16:
        return builder.fpext(raw(ir.HalfType()), floats)
    if element == types.uint8:
        return builder.fmul(emit_from_fp8(builder, raw(ir.IntType(8))), ir.Constant(floats, [256.0] * count))
    wide = builder.zext(raw(ir.IntType(16)), integers)
    return builder.bitcast(builder.shl(wide, ir.Constant(integers, [16] * count)), floats)


def emit_from_fp8(builder: Any, codes: Any) -> Any:
    """Their numbers over 256, which is what their bits are once moved to their places in fp16, even if subnormal."""
    shorts, halves, floats = (ir.VectorType(kind, codes.type.count) for kind in (ir.IntType(16), ir.HalfType(), FLOAT))

    def short(value: int) -> Any:
        return ir.Constant(shorts, [value] * shorts.count)

    bits = builder.and_(builder.shl(builder.sext(codes, shorts), short(7)), short(~0x4000))
    # Only NaN, which is all ones, carries into the exponent's top bit.
    bits = builder.or_(bits, builder.and_(builder.add(bits, short(0x80)), short(0x4000)))
    return builder.fpext(builder.bitcast(bits, halves), floats)


def _emit_to_fp8(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, I32)
    size = builder.and_(bits, I32(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, I32(20)), I32(1))
    # The exponent's bias goes from 127 to 7.
    normal = builder.lshr(builder.add(size, builder.add(odd, I32(0x7FFFF - (120 << 23)))), I32(20))
    # The last place of 2^14 is worth the least subnormal, so this sum rounds to a count of those.
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(size, FLOAT), FLOAT(2.0**14)), I32)
    code = subnormal
    for least, above in ((2.0**-6, normal), (448.0, I32(0x7E)), (math.inf, I32(0x7F))):
        code = builder.select(builder.fcmp_ordered("<", builder.bitcast(size, FLOAT), FLOAT(least)), code, above)
    return builder.trunc(builder.or_(code, builder.and_(builder.lshr(bits, I32(24)), I32(0x80))), ir.IntType(8))


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@intrinsic
def pointer(_: Any, address: Any, example: Any) -> Any:
    """A pointer to values of `example`'s type, from a number or another pointer."""
    kind = types.CPointer(example)
    if isinstance(address, types.CPointer):
        return kind(address, example), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(kind)
        )
    return kind(types.int64, example), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def advance(_: Any, start: Any, elements: Any) -> Any:
    return start(start, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic(prefer_literal=True)
def scratch(_: Any, count: Any, example: Any) -> Any:
    """A constant `count` of values of `example`'s type on the stack, aligned to a cache line."""
    kind = types.unliteral(example)

    def emit(context: Any, builder: Any, _: Any, __: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_value_type(kind), size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(kind)(count, kind), emit


@intrinsic
def load(_: Any, start: Any, index: Any) -> Any:
    return vector_type(start, types.int64), lambda _, builder, __, args: emit_load(
        builder, builder.gep(args[0], [args[1]]), start.dtype
    )


@intrinsic
def store(_: Any, start: Any, index: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), args[2])

    return types.void(types.CPointer(types.float32), types.int64, vector_type), emit


@intrinsic
def read(_: Any, start: Any, index: Any) -> Any:
    """One value, as fp32."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        address = builder.gep(args[0], [args[1]])
        if start.dtype == types.uint8:
            return builder.extract_element(emit_load(builder, address, start.dtype, 1), I32(0))
        value = builder.load(address)
        if start.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), FLOAT)
        return builder.fpext(builder.bitcast(value, ir.HalfType()), FLOAT) if start.dtype == types.int16 else value

    return types.float32(start, types.int64), emit


@intrinsic
def write(_: Any, start: Any, index: Any, value: Any) -> Any:
    """Store one fp32 value, rounded to the nearest, and to even on a tie. In fp8, infinity becomes NaN."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        value, short = args[2], ir.IntType(16)
        if start.dtype == types.uint16:
            bits = builder.bitcast(value, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            rounded = builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFF))), I32(16)), short)
            value = builder.select(builder.fcmp_unordered("uno", value, value), short(0x7FC0), rounded)
        elif start.dtype == types.int16:
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), short)
        elif start.dtype == types.uint8:
            value = _emit_to_fp8(builder, value)
        builder.store(value, builder.gep(args[0], [args[1]]))

    return types.void(start, types.int64, types.float32), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return vector_type(types.float32), lambda _, builder, __, args: emit_splat(builder, args[0])


@intrinsic
def lane_numbers(_: Any) -> Any:
    return vector_type(), lambda *_: ir.Constant(VECTOR, [float(index) for index in range(LANES)])


@intrinsic
def lane(_: Any, value: Any, index: Any) -> Any:
    return types.float32(vector_type, types.int32), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return vector_type(vector_type, vector_type, vector_type), lambda _, builder, __, args: emit_fma(builder, *args)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return vector_type(vector_type, vector_type), lambda _, builder, __, args: builder.select(
        builder.fcmp_ordered(">", *args), *args
    )


@intrinsic
def keep_lanes(_: Any, value: Any, first: Any, end: Any) -> Any:
    """`value` in lanes `first:end`, and minus infinity in the others, whatever they held."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        lanes = ir.Constant(_INTEGERS, list(range(LANES)))
        inside = builder.and_(
            builder.icmp_signed(">=", lanes, emit_splat(builder, args[1])),
            builder.icmp_signed("<", lanes, emit_splat(builder, args[2])),
        )
        return builder.select(inside, args[0], _constant(-math.inf))

    return vector_type(vector_type, types.int32, types.int32), emit


@intrinsic
def where_within(_: Any, distances: Any, limit: Any, value: Any) -> Any:
    """`value` in the lanes whose distance is at most `limit`, and zero in the others."""
    return vector_type(vector_type, types.float32, vector_type), lambda _, builder, __, args: builder.select(
        builder.fcmp_ordered("<=", args[0], emit_splat(builder, args[1])), args[2], _constant(0.0)
    )


@intrinsic
def any_within(_: Any, distances: Any, limit: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", args[0], emit_splat(builder, args[1])), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector_type, types.float32), emit


def _across_lanes(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic that leaves the combination of all lanes in each."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        for bit in range(LANES.bit_length() - 1):
            partners = ir.Constant(_INTEGERS, [index ^ (1 << bit) for index in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return value

    return intrinsic(lambda _, value: (vector_type(vector_type), emit))


total = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
largest = _across_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """Within two units in the last place. Zero below -87, flat above 88, and NaN stays NaN."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", args[0], _constant(88.0)), _constant(88.0), args[0])
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with the exponent's bias.
        rounder = _constant(1.5 * 2**23 + 127)
        shifted = emit_fma(builder, x, _constant(1 / math.log(2)), rounder)
        power = builder.fsub(shifted, rounder)
        log2_head = float(np.float32(math.log(2)))
        rest = emit_fma(builder, power, _constant(-log2_head), x)
        rest = emit_fma(builder, power, _constant(log2_head - math.log(2)), rest)
        series = _constant(1 / math.factorial(7))
        for term in reversed(range(7)):
            series = emit_fma(builder, series, rest, _constant(1 / math.factorial(term)))
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, _INTEGERS), _constant(23, _INTEGERS)), VECTOR)
        return builder.select(
            builder.fcmp_ordered("<", x, _constant(-87.0)), _constant(0.0), builder.fmul(series, scale)
        )

    return vector_type(vector_type), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    apply = intrinsic(lambda _, a, b: (vector_type(vector_type, vector_type), emit))
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == vector_type else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def parts(_: Any, amount: Any, size: Any) -> Any:
    """How many of `size` it takes to hold `amount`, which is not negative."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, args: builder.udiv(
        builder.sub(builder.add(*args), I64(1)), args[1]
    )
