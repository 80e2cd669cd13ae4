"""torch's arithmetic, in a program's ops. Each rule takes lanes for the op's tensors, and gives its results' lanes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pagedllm.models.programs.lanes import Sketch, UntraceableError
from pagedllm_kernels.program import UNARY, Put, Take, Top

Operand = Tensor | float
# Each of the largest takes a pass through all, so a long ranking is left to torch.
_MOST_COMPARISONS = 2**14


class Rules:
    """A method has the name and the arguments of torch's op. An op with other arguments is left to torch."""

    def __init__(self, sketch: Sketch, dtype: torch.dtype) -> None:
        """`dtype` is that of the op's first result."""
        self._sketch, self._dtype = sketch, dtype

    def find(self, name: str) -> Callable[..., Any] | None:
        name = name.strip("_")
        if name in UNARY and not hasattr(self, name):
            return lambda x: self._map(name, x)
        return getattr(self, name, None) if name != "find" else None

    def _map(self, name: str, *operands: Operand) -> Tensor:
        return self._sketch.map(name, self._dtype, *operands)

    def _exact(self, name: str, *operands: Operand) -> Tensor:
        """For the middle of an op, where stock does not round."""
        return self._sketch.map(name, torch.float32, *operands)

    def add(self, a: Operand, b: Operand, alpha: float = 1) -> Tensor:
        return self._map("add", a, b if alpha == 1 else self._exact("mul", b, alpha))

    def sub(self, a: Operand, b: Operand, alpha: float = 1) -> Tensor:
        return self._map("sub", a, b if alpha == 1 else self._exact("mul", b, alpha))

    def rsub(self, a: Operand, b: Operand, alpha: float = 1) -> Tensor:
        return self.sub(b, a, alpha)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self._map("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self._map("div", a, b)

    def neg(self, x: Tensor) -> Tensor:
        return self._map("mul", x, -1)

    def reciprocal(self, x: Tensor) -> Tensor:
        return self._map("div", 1, x)

    def abs(self, x: Tensor) -> Tensor:
        return self._map("maximum", x, self.neg(x))

    def expm1(self, x: Tensor) -> Tensor:
        # This form keeps its digits near zero.
        half = self._exact("tanh", self._exact("mul", x, 0.5))
        return self._map("mul", half, self._exact("add", self._exact("exp", x), 1))

    def pow(self, x: Operand, power: Operand) -> Tensor:
        if not isinstance(x, Tensor) or isinstance(power, Tensor) or power not in (2, 3, 0.5, -0.5):
            raise UntraceableError("it takes an unusual power")
        if power in (0.5, -0.5):
            return self._map("sqrt" if power > 0 else "rsqrt", x)
        return self._map("mul", x, x if power == 2 else self._exact("mul", x, x))

    def relu(self, x: Tensor) -> Tensor:
        return self._map("maximum", x, 0)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._map("gelu" if approximate == "none" else "gelu_tanh", x)

    def softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        if threshold < 20:
            raise UntraceableError("its softplus has a low threshold")
        if beta == 1:
            return self._map("softplus", x)
        return self._map("div", self._exact("softplus", self._exact("mul", x, beta)), beta)

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        return self._map("maximum", a, b)

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        return self._map("minimum", a, b)

    clamp_min, clamp_max = maximum, minimum

    def clamp(self, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def lt(self, a: Operand, b: Operand) -> Tensor:
        return self._map("less", a, b)

    def gt(self, a: Operand, b: Operand) -> Tensor:
        return self._map("less", b, a)

    def eq(self, a: Operand, b: Operand) -> Tensor:
        return self._map("equal", a, b)

    def ne(self, a: Operand, b: Operand) -> Tensor:
        return self.eq(self.eq(a, b), 0)

    def le(self, a: Operand, b: Operand) -> Tensor:
        return self.maximum(self.lt(a, b), self.eq(a, b))

    def ge(self, a: Operand, b: Operand) -> Tensor:
        return self.le(b, a)

    def bitwise_not(self, x: Tensor) -> Tensor:
        return self.eq(x, 0)

    def where(self, condition: Tensor, yes: Operand, no: Operand) -> Tensor:
        return self._map("where", condition, yes, no)

    def masked_fill(self, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
        return self._map("where", mask, value, x)

    def sum(self, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        """Like the other reductions, it may keep the dimensions. The caller gives the result its shape."""
        return self._sketch.reduce("sum", self._dtype, x, dims or range(x.ndim))

    def amax(self, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
        return self._sketch.reduce("max", self._dtype, x, dims or range(x.ndim))

    def mean(self, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        total = self._sketch.reduce("sum", torch.float32, x, dims or range(x.ndim))
        return self._map("mul", total, total.numel() / x.numel())

    def linalg_vector_norm(
        self, x: Tensor, order: float = 2, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        if order not in (1, 2):
            raise UntraceableError("it takes an unusual norm")
        exact = Rules(self._sketch, torch.float32)
        return self.sum(exact.abs(x), dims) if order == 1 else self._map("sqrt", exact.sum(exact.mul(x, x), dims))

    def softmax(self, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        exact = Rules(self._sketch, torch.float32)
        powers = self._exact("exp", exact.sub(x, exact.amax(x, [dim])))
        return self._map("div", powers, exact.sum(powers, [dim]))

    def native_layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        exact, dims = Rules(self._sketch, torch.float32), range(-len(shape), 0)
        mean = exact.mean(x, dims)
        x, scale = exact.fused_rms_norm(exact.sub(x, mean), shape, weight, eps)
        return x if bias is None else self._map("add", x, bias), mean, scale

    def fused_rms_norm(
        self, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
    ) -> tuple[Tensor, Tensor]:
        if eps is None:
            raise UntraceableError("its norm leaves epsilon to torch")
        exact = Rules(self._sketch, torch.float32)
        scale = self._exact("rsqrt", exact.add(exact.mean(exact.mul(x, x), range(-len(shape), 0)), eps))
        x = exact.mul(x, scale)
        return x if weight is None else self._map("mul", x, weight), scale

    def topk(
        self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Tensor, Tensor]:
        if k * x.shape[dim] > _MOST_COMPARISONS:
            raise UntraceableError("it ranks too many numbers")
        places = self._along(Top, dim, k, torch.int64, x if largest else self.neg(x))
        return self.gather(x, dim, places), places

    def max(self, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        # Of equals it takes the first, and `topk` may not.
        largest, countdown = self.amax(x, [dim]), [self._sketch.lane_of(-place) for place in range(x.shape[dim])]
        places = torch.tensor(countdown, device="cpu").view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
        keys = self._exact("where", self._exact("equal", x, largest), places, -x.shape[dim])
        return largest, self.topk(keys, 1, dim)[1]

    def gather(self, x: Tensor, dim: int, places: Tensor) -> Tensor:
        return self._along(Take, dim, places.shape[dim], self._dtype, x, places)

    def index(self, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
        if x.ndim != 1 or (places := indices[0]) is None or not places.ndim:
            raise UntraceableError("it indexes several dimensions")
        places = self._exact("where", self._exact("less", places, 0), self._exact("add", places, len(x)), places)
        return self.gather(x.expand(*places.shape[:-1], -1), -1, places)

    def scatter(self, x: Tensor, dim: int, places: Tensor, values: Operand) -> Tensor:
        values = values if isinstance(values, Tensor) else self._sketch.filled(values, places.shape)
        if values.shape != places.shape:
            raise UntraceableError("it scatters only some of its values")
        return self._along(Put, dim, x.shape[dim], self._dtype, x, places, values)

    def _along(self, op: Any, dim: int, length: int, dtype: torch.dtype, *operands: Tensor) -> Tensor:
        """An op on each line along `dim`, whose result has that `length`."""
        lines = [operand.movedim(dim, -1) for operand in operands]
        if any(line.shape[:-1] != lines[0].shape[:-1] for line in lines):
            raise UntraceableError("it indexes only a part of a tensor")
        outer = lines[0].shape[:-1]
        arranged, groups, lanes_of = self._sketch.arrange(*(line.reshape(math.prod(outer), -1) for line in lines))
        values = [self._sketch.held(x, groups * line.shape[-1]) for x, line in zip(arranged, lines, strict=True)]
        self._sketch.add(op(out := self._sketch.value(groups * length, dtype), *values, groups))
        return lanes_of(out).view(*outer, length).movedim(-1, dim)
