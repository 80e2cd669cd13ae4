"""Weights that AMX cannot read where they lie, copied to bf16 a block at a time.

A copy is `[length / STEP, COLUMNS, STEP]`, so that each tile of it is contiguous.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.pairs import SHORTS, STEP, WORDS, emit_call, emit_pairs
from pagedllm_kernels.cpu.simd import (
    FLOAT,
    FP32,
    I64,
    INT64,
    LANES,
    VECTOR,
    advance,
    compiled,
    emit_from_fp8,
    emit_load,
    emit_pick,
    emit_splat,
    load,
    pointer,
    scratch,
    store,
    vector_type,
)
from pagedllm_kernels.cpu.tiles import transpose_tile
from pagedllm_kernels.cpu.unpacking import FORMATS

COLUMNS = 2 * LANES  # of a block
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_SQUARES = COLUMNS * LANES


def _emit_bytes(builder: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [I64(offset)]), _BYTES.as_pointer()), align=1)


@intrinsic(prefer_literal=True)
def scaled_table(_: Any, form: Any, table: Any, scale: Any, zero: Any) -> Any:
    """The 16 weights that a group's 4-bit codes stand for, twice. The scale and zero are those of `unpack_scales`."""
    kind = FORMATS[form.literal_value]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if kind.name == "table4":
            numbers = emit_load(builder, args[1], types.float32)
        else:
            numbers = ir.Constant(VECTOR, [(code - 8) * kind.factor for code in range(LANES)])
            numbers = builder.fsub(numbers, emit_splat(builder, args[3]))
        weights = builder.fmul(numbers, emit_splat(builder, args[2]))
        return emit_pairs(builder, weights, weights)

    return vector_type(form, table, types.float32, types.float32), emit


@intrinsic(prefer_literal=True)
def look_up(_: Any, form: Any, codes: Any, table: Any) -> Any:
    """A step of 4-bit codes. The instruction reads five bits of each place, which is why the table is there twice."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        words = builder.zext(_emit_bytes(builder, args[1]), WORDS)
        down, up = (4, 16) if FORMATS[form.literal_value].name == "table4" else (0, 12)
        first, second = (ir.Constant(WORDS, [shift] * LANES) for shift in (down, up))
        places = builder.bitcast(builder.or_(builder.lshr(words, first), builder.shl(words, second)), SHORTS)
        found = emit_call(builder, "avx512.permvar.hi.512", SHORTS, builder.bitcast(args[2], SHORTS), places)
        return builder.bitcast(found, VECTOR)

    return vector_type(form, codes, vector_type), emit


@intrinsic(prefer_literal=True)
def scale_bytes(_: Any, form: Any, has_zeros: Any, codes: Any, scale: Any, zero: Any) -> Any:
    """A step of 8-bit codes. The scale and zero are those of `unpack_scales`."""
    kind = FORMATS[form.literal_value]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        def half(offset: int) -> Any:
            raw = _emit_bytes(builder, args[2], offset)
            if kind.name == "fp8":
                return builder.fmul(emit_from_fp8(builder, raw), emit_splat(builder, args[3]))
            if kind.name == "uint8":
                raw = builder.xor(raw, ir.Constant(_BYTES, [0x80] * LANES))
            numbers = builder.sitofp(builder.sext(raw, WORDS), VECTOR)
            if has_zeros.literal_value:
                numbers = builder.fsub(numbers, emit_splat(builder, builder.fmul(args[4], FLOAT(1 / kind.factor))))
            return builder.fmul(numbers, emit_splat(builder, builder.fmul(args[3], FLOAT(kind.factor))))

        return emit_pairs(builder, half(0), half(LANES))

    return vector_type(form, has_zeros, codes, types.float32, types.float32), emit


@intrinsic(prefer_literal=True)
def _zip(_: Any, a: Any, b: Any, half: Any) -> Any:
    """Pairs of one half of the bf16 numbers in `a` with those in `b`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        places = (half.literal_value * LANES + index // 2 + index % 2 * STEP for index in range(STEP))
        shorts = [builder.bitcast(each, SHORTS) for each in args[:2]]
        return builder.bitcast(emit_pick(builder, shorts[0], shorts[1], places), VECTOR)

    return vector_type(vector_type, vector_type, half), emit


@compiled
def turn_step(weights: Any, pitch: int, copy: Any) -> None:
    """One step of a block of transposed bf16 weights, whose lines are `pitch` bytes apart."""
    squares, starts = scratch(_SQUARES, FP32), scratch(LANES, INT64)
    for pair in range(LANES):
        a = load(pointer(advance(weights, 2 * pair * pitch), FP32), 0)
        b = load(pointer(advance(weights, (2 * pair + 1) * pitch), FP32), 0)
        store(squares, pair * COLUMNS, _zip(a, b, 0))
        store(squares, pair * COLUMNS + LANES, _zip(a, b, 1))
        starts[pair] = pair * COLUMNS
    transpose_tile(squares, starts, copy, LANES)
    transpose_tile(advance(squares, LANES), starts, advance(copy, LANES * LANES), LANES)
