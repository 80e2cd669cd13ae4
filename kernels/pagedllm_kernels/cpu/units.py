"""The matrix units that the kernels can use, as data."""

from typing import Literal, NamedTuple

import torch
from numba.core.registry import cpu_target

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()

IS_AMD = _CPU.startswith("znver")


class MatrixUnit(NamedTuple):
    """One whose operands are fp32, converted as they are loaded. It can do every product."""

    name: str
    triples: tuple[str, ...]
    features: frozenset[str]
    lanes: int  # fp32 values in a vector. A linear's tile has as many columns.
    unpacking_rows: int  # the most in a tile that also unpacks the weights, which takes registers
    rows: int  # the most in a tile that reads them unpacked
    outer: tuple[int, int]  # the rows and vectors of `outer_tile`
    piece: int  # so deep a tile of unpacked weights stays in L1 while the rows pass by
    cached_inputs: int  # so many stay in L2 while the weights pass through it
    # A table of 16 values is one vector, or four planes of bytes for AVX2's shuffle, or is read a value at a time.
    lookup: Literal["vector", "bytes", "memory"]
    pins: bool  # a vector is one x86 register, so inline assembly can fix the order of instructions


class PairUnit(NamedTuple):
    """One that multiplies *pairs*: two bf16 numbers that are neighbours in the depth. Its sums are fp32."""

    name: str
    features: frozenset[str]
    has_tiles: bool  # registers of 16 by 16 pairs, in place of vectors
    interleaved: int  # so many rows of inputs are packed together, a pair from each in turn
    least_columns: int
    unpacks: bool  # it takes quantised and transposed weights too


_AVX2 = frozenset({"+avx2", "+fma", "+f16c"})
# Best first. Three quarters of the registers hold sums. On Arm, a vector is two registers.
UNITS = (
    MatrixUnit(
        "AVX-512", ("x86",), _AVX2 | {"+avx512f", "+avx512bw"}, 16, 4, 6, (6, 4), 384, 96 * 1024, "vector", True
    ),
    MatrixUnit("AVX2", ("x86",), _AVX2, 8, 2, 3, (6, 2), 576, 48 * 1024, "bytes", True),
    MatrixUnit("Arm", ("aarch64", "arm64"), frozenset(), 8, 2, 3, (6, 2), 576, 48 * 1024, "memory", False),
)

_BF16 = UNITS[0].features | {"+avx512bf16"}
PAIR_UNITS = (
    PairUnit("AMX", _BF16 | {"+amx-tile", "+amx-bf16"}, True, 16, 32, True),
    PairUnit("AVX-512 BF16", _BF16, False, 1, 1, False),
)

_HAS = set(_FEATURES.split(","))
_PRESENT = [unit for unit in UNITS if _TRIPLE.startswith(unit.triples) and unit.features <= _HAS]
SUPPORTED = bool(_PRESENT)
UNIT = _PRESENT[0] if _PRESENT else UNITS[-1]
# Linux lets a process use tiles only once it has asked.
PRESENT_PAIR_UNITS = [
    unit for unit in PAIR_UNITS if unit.features <= _HAS and (not unit.has_tiles or torch.cpu._init_amx())
]
