"""Storing a vector in a narrower type, with the same rounding as `write` gives one value."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import FLOAT, I32, LANES, VECTOR, emit_store, vector_type

_INTEGERS, _SHORTS = ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(16), LANES)


def _integers(value: int) -> Any:
    return ir.Constant(_INTEGERS, [I32(value)] * LANES)


def _floats(value: float) -> Any:
    return ir.Constant(VECTOR, [FLOAT(value)] * LANES)


def _shortened(builder: Any, bits: Any, dropped: int, addend: int = 0) -> Any:
    """`bits + addend` without so many of the lowest: to the nearest, and to even on a tie."""
    odd = builder.and_(builder.lshr(bits, _integers(dropped)), _integers(1))
    half = builder.add(odd, _integers((1 << dropped - 1) - 1 + addend))
    return builder.lshr(builder.add(bits, half), _integers(dropped))


def emit_narrow(builder: Any, value: Any, element: Any) -> Any:
    """The vector as memory of that type holds it."""
    if element == types.float32:
        return value
    if element == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), _SHORTS)
    bits = builder.bitcast(value, _INTEGERS)
    if element == types.uint16:
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _integers(0x7FC0), _shortened(builder, bits, 16)), _SHORTS)
    size_bits = builder.and_(bits, _integers(0x7FFFFFFF))
    size = builder.bitcast(size_bits, VECTOR)
    # The exponent's bias goes from 127 to 7.
    normal = _shortened(builder, size_bits, 20, -(120 << 23))
    # The last place of 2^14 is worth the least subnormal, so this sum rounds to a count of those.
    code = builder.bitcast(builder.fadd(size, _floats(2.0**14)), _INTEGERS)
    for least, above in ((2.0**-6, normal), (448.0, _integers(0x7E)), (math.inf, _integers(0x7F))):
        code = builder.select(builder.fcmp_ordered("<", size, _floats(least)), code, above)
    sign = builder.and_(builder.lshr(bits, _integers(24)), _integers(0x80))
    return builder.trunc(builder.or_(code, sign), ir.VectorType(ir.IntType(8), LANES))


@intrinsic
def store_rounded(_: Any, start: Any, index: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), emit_narrow(builder, args[2], start.dtype))

    return types.void(start, types.int64, vector_type), emit
