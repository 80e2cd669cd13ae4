"""Rounding a product's inputs to bf16, as stock holds them, and packing them for a `PairUnit`.

A *block* of `n` interleaved rows is `[depth / 2, n]` pairs. All blocks but the last are full, and nothing is padded.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.simd import (
    FP32,
    I32,
    INT64,
    LANES,
    VECTOR,
    advance,
    emit_splat,
    load,
    parts,
    pointer,
    scratch,
    store,
    vector_type,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.cpu.tiles import transpose_tile
from pagedllm_kernels.cpu.units import PairUnit

STEP = 2 * LANES  # the numbers in a vector of pairs. A depth is a multiple of it.
SHORTS, WORDS = ir.VectorType(ir.IntType(16), STEP), ir.VectorType(I32, LANES)
OVERRUN = LANES  # so many pairs past the last may be read
_SQUARE = LANES * LANES


def emit_call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """One of LLVM's x86 intrinsics. llvmlite has no type for bf16, so they take integers, as they once did."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), operands)


def emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Two vectors in bf16, end to end, as the bits of one."""
    return builder.bitcast(emit_call(builder, "avx512bf16.cvtne2ps2bf16.512", SHORTS, second, first), VECTOR)


def emit_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """`emit_fma` for vectors of pairs."""
    return emit_call(builder, "avx512bf16.dpbf16ps.512", VECTOR, sums, *(builder.bitcast(v, WORDS) for v in (a, b)))


@intrinsic
def _pairs(_: Any, first: Any, second: Any) -> Any:
    return vector_type(vector_type, vector_type), lambda _, builder, __, args: emit_pairs(builder, *args)


@intrinsic
def _store_first(_: Any, start: Any, index: Any, value: Any, count: Any) -> Any:
    """Only the first `count` lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        mask = builder.icmp_signed("<", ir.Constant(WORDS, list(range(LANES))), emit_splat(builder, args[3]))
        address = builder.bitcast(builder.gep(args[0], [args[1]]), ir.IntType(8).as_pointer())
        emit_call(
            builder, "avx512.mask.storeu.ps.512", ir.VoidType(), address, args[2], builder.bitcast(mask, SHORTS.element)
        )

    return types.void(start, types.int64, vector_type, types.int32), emit


def pack_op(unit: PairUnit, x: Argument, out: Argument, rows: Argument, depth: int) -> Op:
    """From fp32 `[rows, depth]` to half as many bytes."""
    return Op(_kernel(), (x, out, rows, depth, unit.interleaved))


@functools.cache
def _kernel() -> Any:
    def pack(args: Any) -> None:
        rows, depth, interleaved = args[3], args[4], args[5]
        square, turned, starts = scratch(_SQUARE, FP32), scratch(_SQUARE, FP32), scratch(LANES, INT64)
        for row in range(LANES):
            starts[row] = row * LANES
        task = claim(args)
        while task < parts(rows, LANES):
            top, height = task * LANES, min(LANES, rows - task * LANES)
            x, out = advance(pointer(args[1], FP32), top * depth), advance(pointer(args[2], FP32), top * depth // 2)
            if interleaved == 1 or height == 1:
                for index in range(0, height * depth, STEP):
                    store(out, index // 2, _pairs(load(x, index), load(x, index + LANES)))
            else:
                for start in range(0, depth, STEP):
                    for row in range(height):
                        index = row * depth + start
                        store(square, row * LANES, _pairs(load(x, index), load(x, index + LANES)))
                    transpose_tile(square, starts, turned, LANES)
                    for pair in range(LANES):
                        _store_first(out, (start // 2 + pair) * height, load(turned, pair * LANES), height)
            task = claim(args)

    return compile_kernel(pack)
