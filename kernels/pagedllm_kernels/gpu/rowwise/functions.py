"""All that generated source may name. Its tiles are `[tokens, rows, columns]`, and any of these may be broadcast."""

import triton
import triton.language as tl

from pagedllm_kernels.gpu.cache import store_heads
from pagedllm_kernels.gpu.matmul import load_sum

__all__ = ["MAPS", "load_sum", "store_heads"]

# Triton's plain quotient is approximate, which would not do under a floor.
MAPS = {
    "copy": "{0}",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "tl.rsqrt({0})",
    "tanh": "tanh({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "silu": "{0} / (1 + tl.exp(-{0}))",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    # (1 + tanh(z)) / 2 is the sigmoid of 2z.
    "gelu_tanh": "{0} / (1 + tl.exp(-1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0})))",
    "softplus": "softplus({0})",
    "floor": "tl.floor({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn(*tl.broadcast({0}, {1}))",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "less": "({0} < {1}).to(tl.float32)",
    "equal": "({0} == {1}).to(tl.float32)",
    "where": "tl.where({0} == 0, {2}, {1})",
}


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton's own is per vendor. Near zero the quotient would cancel, so there it is a series."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 + small * (-1 / 2 + small * (1 / 3 + small * (-1 / 4 + small * (1 / 5)))))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 16, series, tl.log(1 + small))


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    """Triton's own passes over NaN."""
    return tl.max(x, 2, keep_dims=True) + row_sum(tl.where(x == x, 0.0, x))


@triton.jit
def inside(places: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The nearest of so many places. NaN gives the first."""
    return tl.where(places > 0, tl.where(places < COUNT - 1, places, COUNT - 1), 0).to(tl.int32)


@triton.jit
def store_top(
    pointers: tl.tensor, live: tl.tensor, x: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, TOP: tl.constexpr
) -> None:
    """From each row's pointer on: the places of the largest of its first `COUNT` columns."""
    x, free = tl.broadcast(tl.where(x == x, x, -float("inf")), live & (columns < COUNT))
    for rank in range(TOP):
        best = tl.max(tl.where(free, x, -float("inf")), 2, keep_dims=True)
        place = tl.min(tl.where(free & (x == best), columns, COUNT), 2, keep_dims=True)
        tl.store(pointers + rank, place.to(tl.float32), mask=live)
        free = free & (columns != place)
