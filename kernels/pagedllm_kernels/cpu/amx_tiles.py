"""AMX's instructions. Each of its eight registers is set up as 16 lines of 64 bytes, and is named by a constant."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.pairs import emit_call

_I8, _VOID = ir.IntType(8), ir.VoidType()
# The palette and reserved bytes; each register's bytes in a line, in 16 bits; and each one's lines.
_SHAPES = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)


@intrinsic
def take_tiles(_: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, __: Any) -> None:
        shapes = context.insert_const_bytes(builder.module, _SHAPES)
        emit_call(builder, "ldtilecfg", _VOID, builder.bitcast(shapes, _I8.as_pointer()))

    return types.void(), emit


@intrinsic
def release_tiles(_: Any) -> Any:
    """Or the system would save 8 KB of them at every switch of threads."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        emit_call(builder, "tilerelease", _VOID)

    return types.void(), emit


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, tile: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        emit_call(builder, "tilezero", _VOID, _I8(tile.literal_value))

    return types.void(tile), emit


def _move(instruction: str) -> Any:
    """An intrinsic that takes a register, an address, and the bytes between two lines."""

    def move(_: Any, tile: Any, start: Any, stride: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            address = builder.bitcast(args[1], _I8.as_pointer())
            emit_call(builder, instruction, _VOID, _I8(tile.literal_value), address, args[2])

        return types.void(tile, start, types.int64), emit

    return intrinsic(prefer_literal=True)(move)


load_tile, store_tile = _move("tileloadd64"), _move("tilestored64")
stream_tile = _move("tileloaddt164")  # a load of what is not worth a place in L1


@intrinsic(prefer_literal=True)
def multiply_tiles(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """`sums[i, j] += a[i, k] . b[k, j]` for each `k`, where both hold pairs."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        emit_call(builder, "tdpbf16ps", _VOID, *(_I8(tile.literal_value) for tile in (sums, a, b)))

    return types.void(sums, a, b), emit
