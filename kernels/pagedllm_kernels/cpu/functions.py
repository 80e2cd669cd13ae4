"""Functions of a vector, for a program's ops."""

import math
from typing import Any

from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import compiled, exp, splat, vector_type

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _chooser(comparison: str) -> Any:
    """An intrinsic that takes its third argument where the first two compare so, and else its fourth."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, *args[:2]), *args[2:])

    return intrinsic(lambda _, a, b, yes, no: (vector_type(*[vector_type] * 4), emit))


if_less, if_equal = _chooser("<"), _chooser("==")


@compiled
def sigmoid(x: Any) -> Any:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@compiled
def gelu_tanh(x: Any) -> Any:
    # (1 + tanh(z)) / 2 is the sigmoid of 2z.
    return x * sigmoid(x * (splat(_GELU_LINEAR) + splat(_GELU_CUBIC) * x * x))


@compiled
def tanh(x: Any) -> Any:
    # Near zero the exponential would cancel its digits away, and the series is within 1e-8 there.
    square = x * x
    series = splat(-17 / 315) + square * splat(62 / 2835)
    series = splat(1) + square * (splat(-1 / 3) + square * (splat(2 / 15) + square * series))
    return if_less(square, splat(1 / 16), x * series, splat(1) - splat(2) / (exp(x + x) + splat(1)))


@compiled
def gelu(x: Any) -> Any:
    """With Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7."""
    size = if_less(x, splat(0), splat(0) - x, x) * splat(0.5**0.5)
    t = splat(1) / (splat(1) + splat(0.3275911) * size)
    series = splat(1.421413741) + t * (splat(-1.453152027) + t * splat(1.061405429))
    tail = splat(0.5) * t * (splat(0.254829592) + t * (splat(-0.284496736) + t * series)) * exp(splat(0) - size * size)
    return x * if_less(x, splat(0), tail, splat(1) - tail)
