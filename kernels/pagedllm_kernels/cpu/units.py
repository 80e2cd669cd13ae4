"""The matrix units that the kernels can use, as data. Their operands are fp32, converted as they are loaded."""

from typing import Literal, NamedTuple

from numba.core.registry import cpu_target

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()

IS_AMD = _CPU.startswith("znver")


class MatrixUnit(NamedTuple):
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


_AVX2 = frozenset({"+avx2", "+fma", "+f16c"})
# Best first. Three quarters of the registers hold sums. On Arm, a vector is two registers.
UNITS = (
    MatrixUnit(
        "AVX-512", ("x86",), _AVX2 | {"+avx512f", "+avx512bw"}, 16, 4, 6, (6, 4), 384, 96 * 1024, "vector", True
    ),
    MatrixUnit("AVX2", ("x86",), _AVX2, 8, 2, 3, (6, 2), 576, 48 * 1024, "bytes", True),
    MatrixUnit("Arm", ("aarch64", "arm64"), frozenset(), 8, 2, 3, (6, 2), 576, 48 * 1024, "memory", False),
)

_PRESENT = [unit for unit in UNITS if _TRIPLE.startswith(unit.triples) and unit.features <= set(_FEATURES.split(","))]
SUPPORTED = bool(_PRESENT)
UNIT = _PRESENT[0] if _PRESENT else UNITS[-1]
