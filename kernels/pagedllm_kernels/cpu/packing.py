"""The layout of a linear layer's inputs.

A vector holds four consecutive values from each of a band of `BAND` rows, and a band's vectors lie in order.
Four weights, repeated across a vector as they are loaded, then serve the whole band. So weights are read
where they lie, and a dot product ends in a sum over four lanes, not over all of them.
"""

import functools
from typing import Any

from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.simd import (
    FP32,
    I64,
    LANES,
    emit_load,
    emit_pick,
    emit_store,
    load,
    pointer,
    splat,
    vector_type,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel

QUAD = 4
BAND = LANES // QUAD


def whole_bands(rows: int) -> int:
    """The rows to allocate. Those past the last are multiplied too, and denormal junk there would be slow."""
    return -(-rows // BAND) * BAND


def _places(builder: Any, start: Any, row: Any, width: Any, index: Any) -> list[Any]:
    within = builder.urem(row, I64(BAND))
    band = builder.gep(start, [builder.mul(builder.sub(row, within), width)])
    first = builder.gep(band, [builder.add(builder.mul(within, I64(QUAD)), builder.mul(index, I64(BAND)))])
    return [builder.gep(first, [I64(quad * LANES)]) for quad in range(BAND)]


@intrinsic
def load_packed(_: Any, start: Any, row: Any, width: Any, index: Any) -> Any:
    """`[row, index : index + LANES]` of a matrix that is `width` wide."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        parts = [emit_load(builder, address, types.float32, QUAD) for address in _places(builder, *args)]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [emit_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    return vector_type(start, types.int64, types.int64, types.int64), emit


@intrinsic
def store_packed(_: Any, start: Any, row: Any, width: Any, index: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for quad, address in enumerate(_places(builder, *args[:4])):
            emit_store(builder, address, emit_pick(builder, args[4], args[4], range(quad * QUAD, (quad + 1) * QUAD)))

    return types.void(start, types.int64, types.int64, types.int64, vector_type), emit


def pack_op(x: Argument, out: Argument, rows: Argument, width: int) -> Op:
    """From plain fp32 rows. It zeroes those that fill the last band."""
    return Op(_pack(), (x, out, rows, width))


@functools.cache
def _pack() -> Any:
    def pack(args: Any) -> None:
        x, out, rows, width = pointer(args[1], FP32), pointer(args[2], FP32), args[3], args[4]
        first = claim(args) * BAND
        while first < rows:
            for row in range(first, first + BAND):
                for index in range(0, width, LANES):
                    store_packed(out, row, width, index, load(x, row * width + index) if row < rows else splat(0))
            first = claim(args) * BAND

    return compile_kernel(pack)
