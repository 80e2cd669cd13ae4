"""A row's softmax so far, as a *record*: a vector of its peak, a vector whose lanes add up to its mass, and its sums.

Scores are in bits, so that a weight is a power of two. What a row does not see has the weight zero, and leaves its
record exactly as it was. So it does not matter whether that is skipped.
"""

import math
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from pagedllm_kernels.cpu.attention_tile import WIDTH
from pagedllm_kernels.cpu.simd import (
    I32,
    LANES,
    VECTOR,
    compiled,
    emit_fma,
    keep_lanes,
    lane,
    largest,
    load,
    maximum,
    splat,
    store,
    vector_type,
)

PART = 64  # tokens whose scores become weights together
BITS = 1 / math.log(2)  # in a score of one
PEAK, MASS, SUMS = 0, LANES, 2 * LANES
# Finite, so that a part of which a row sees nothing rescales by one.
LOWEST_PEAK = -1e38
# Of 2^x between -1/2 and 1/2, with the least relative error: 1e-7. Highest power first.
_SERIES = (0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978, 1.0)


def record_size(value_row: int) -> int:
    return SUMS + -(-value_row // WIDTH) * WIDTH


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """For a `value` up to 127. Exactly one at zero and zero from -127 down, and NaN stays NaN."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        def constant(number: float, kind: Any = VECTOR) -> Any:
            return ir.Constant(kind, [number] * LANES)

        x = builder.select(builder.fcmp_ordered("<", args[0], constant(-127.0)), constant(-127.0), args[0])
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with the exponent's bias.
        rounder, integers = constant(1.5 * 2**23 + 127), ir.VectorType(I32, LANES)
        shifted = builder.fadd(x, rounder)
        rest, series = builder.fsub(x, builder.fsub(shifted, rounder)), constant(_SERIES[0])
        for term in _SERIES[1:]:
            series = emit_fma(builder, series, rest, constant(term))
        power = builder.shl(builder.bitcast(shifted, integers), constant(23, integers))
        return builder.fmul(series, builder.bitcast(power, VECTOR))

    return vector_type(vector_type), emit


@compiled
def clear(record: Any, size: int) -> None:
    store(record, PEAK, splat(LOWEST_PEAK))
    for index in range(MASS, size, LANES):
        store(record, index, splat(0))


@compiled
def copy(source: Any, target: Any, size: int) -> None:
    for index in range(0, size, LANES):
        store(target, index, load(source, index))


@compiled
def merge(later: Any, record: Any, size: int) -> None:
    peak = maximum(load(later, PEAK), load(record, PEAK))
    keep, share = exp2(load(record, PEAK) - peak), exp2(load(later, PEAK) - peak)
    store(record, PEAK, peak)
    for index in range(MASS, size, LANES):
        store(record, index, load(record, index) * keep + load(later, index) * share)


@compiled
def hide(scores: Any, first: int, end: int) -> None:
    """A part's scores outside `first:end`, whatever they held."""
    for index in range(0, PART, LANES):
        store(scores, index, keep_lanes(load(scores, index), first - index, end - index))


@compiled
def raise_peak(scores: Any, record: Any) -> Any:
    """To cover a part's scores. Returns the old peak less the new."""
    before = peak = load(record, PEAK)
    for index in range(0, PART, LANES):
        peak = maximum(load(scores, index), peak)
    peak = largest(peak)
    store(record, PEAK, peak)
    return lane(before - peak, 0)


@compiled
def weigh(scores: Any, record: Any, keep: float) -> None:
    """Turn a part's scores into weights, and add those to the mass."""
    peak, mass = load(record, PEAK), load(record, MASS) * splat(keep)
    for index in range(0, PART, LANES):
        weights = exp2(load(scores, index) - peak)
        store(scores, index, weights)
        mass = mass + weights
    store(record, MASS, mass)
