"""Following every number of a layer, to learn which token it belongs to and where it was computed.

A traced tensor has a twin of int64 *lanes*, each of which names a value, a token and a column. Views, joins and writes
in place are simply done to the twins, so they need no rules. Only arithmetic makes new values. Its operands must hold
the same columns for every token, or it would mix tokens or go by their place in the row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.program import Map, Pick, Reduce, Run, Value

# A lane's bits: the source, the token from one on or zero for any, and the column.
_SOURCE, _TOKEN = 40, 32
_TOKEN_BITS, _COLUMN_BITS = 0xFF << _TOKEN, (1 << _TOKEN) - 1
MIXES = "it mixes tokens, or goes by their place in the row"


class UntraceableError(Exception):
    """It says what a program cannot express."""

    def copy(self) -> "UntraceableError":
        """Without the frames. One that is kept would make a cycle of them, and keep the weights alive."""
        return type(self)(*self.args)


class MixesTokensError(UntraceableError):
    """Such code gives another answer on a packed row."""


class Sketch:
    """A layer's steps and ops, in the order in which they were found. Weights are still slots."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.steps: list[Any] = []
        self._sources: list[Value | float | UntraceableError] = []
        self._known: dict[object, Any] = {}

    def value(self, width: int, dtype: torch.dtype) -> Value:
        self._sources.append(value := Value(len(self._sources), width, dtype))
        return value

    def add(self, step: Any) -> None:
        self.steps.append(step)

    def lanes(self, value: Value, per_token: bool = True) -> Tensor:
        """`[tokens, width]`, or `[1, width]` if all tokens have the same."""
        tokens = np.arange(1, self.tokens + 1) if per_token else np.zeros(1, np.int64)
        return torch.from_numpy((value.number << _SOURCE) + (tokens[:, None] << _TOKEN) + np.arange(value.width))

    def lane_of(self, source: float | UntraceableError) -> int:
        """That of a constant, or of a number that is not known. Computing with the second raises it."""
        source = source.copy() if isinstance(source, UntraceableError) else float(source)
        key = repr(source)
        if key not in self._known:
            self._known[key] = len(self._sources) << _SOURCE
            self._sources.append(source)
        return int(self._known[key])

    def filled(self, source: float | UntraceableError, shape: Sequence[int] = ()) -> Tensor:
        return torch.tensor(self.lane_of(source), device="cpu").expand(tuple(shape))

    def require_known(self, lanes: Tensor) -> None:
        for number in np.unique(lanes.numpy() >> _SOURCE):
            if isinstance(source := self._sources[number], UntraceableError):
                raise source.copy()

    def arrange(self, *operands: Tensor) -> tuple[list[Value | float], int, Callable[[Value], Tensor]]:
        """Each operand is `[items, any]`, and an item's lanes are computed together.

        Returns the operands with each token's items in a row, how many those are, and a function that gives a result's
        lanes in the items' first order.
        """
        arrays = [operand.numpy() for operand in operands]
        if not all(array.size for array in arrays):
            raise UntraceableError("it computes with an empty tensor")
        owners = [((array & _TOKEN_BITS) >> _TOKEN).astype(np.uint8) for array in arrays]
        tokens = np.max([each.max(1) for each in owners], 0)
        rows = self.tokens if tokens.any() else 1
        order = np.argsort(tokens, kind="stable")
        mixed = any(((each != 0) & (each != tokens[:, None])).any() for each in owners)
        even = rows == 1 or (np.bincount(tokens, minlength=rows + 1)[1:] * rows == len(tokens)).all()
        patterns = [(array[order] & ~_TOKEN_BITS).reshape(rows, -1) for array in arrays] if even else []
        if mixed or not even or any((pattern != pattern[0]).any() for pattern in patterns):
            for operand in operands:
                self.require_known(operand)
            raise MixesTokensError(MIXES)

        def lanes_of(value: Value) -> Tensor:
            placed = np.empty((len(order), value.width * rows // len(order)), np.int64)
            placed[order] = self.lanes(value, rows > 1).numpy().reshape(placed.shape)
            return torch.from_numpy(placed)

        return [self._picked(pattern[0]) for pattern in patterns], len(order) // rows, lanes_of

    def row(self, lanes: Tensor, dtype: torch.dtype) -> Value:
        """The value whose rows are `lanes`, `[tokens, ...]`, in that order."""
        lanes = lanes.reshape(self.tokens, -1)
        owners = torch.arange(1, self.tokens + 1, device="cpu")[:, None] << _TOKEN
        (operand, _), _, _ = self.arrange(lanes, owners + self.lane_of(0))
        return self.held(operand, lanes.shape[1], dtype)

    def held(self, operand: Value | float, width: int, dtype: torch.dtype | None = None) -> Value:
        """As a value, and in `dtype` if that is given."""
        if isinstance(operand, Value) and dtype in (None, operand.dtype):
            return operand
        if (key := (repr(operand), width, dtype)) not in self._known:
            self.add(Map(out := self.value(width, dtype or torch.float32), "copy", (operand,)))
            self._known[key] = out
        value: Value = self._known[key]
        return value

    def map(self, name: str, dtype: torch.dtype, *operands: Tensor | float) -> Tensor:
        given = torch.broadcast_tensors(*(x if isinstance(x, Tensor) else self.filled(x) for x in operands))
        arranged, width, lanes_of = self.arrange(*(each.reshape(-1, 1) for each in given))
        self.add(Map(out := self.value(width, dtype), name, tuple(arranged)))
        return lanes_of(out).view(given[0].shape)

    def reduce(self, name: str, dtype: torch.dtype, x: Tensor, dims: Sequence[int]) -> Tensor:
        """It keeps the dimensions."""
        dims = sorted(dim % x.ndim for dim in dims)
        size = math.prod(x.shape[dim] for dim in dims)
        (operand,), count, lanes_of = self.arrange(x.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size))
        source = self.held(operand, count * size)
        self.add(Reduce(out := self.value(count, dtype), name, source))
        return lanes_of(out).view([1 if dim in dims else length for dim, length in enumerate(x.shape)])

    def _picked(self, pattern: np.ndarray) -> Value | float:
        numbers, columns = pattern >> _SOURCE, pattern & _COLUMN_BITS
        distinct, places = np.unique(numbers, return_inverse=True)
        found: list[Value | float] = []
        for number in distinct:
            if isinstance(source := self._sources[number], UntraceableError):
                raise source.copy()
            found.append(source)
        first = found[0]
        whole = not isinstance(first, Value) or np.array_equal(columns, np.arange(first.width))
        if len(found) == 1 and whole:
            return first
        if (key := pattern.tobytes()) not in self._known:
            sources = tuple(self.held(source, 1) for source in found)
            dtypes = {source.dtype for source in sources}
            out = self.value(len(pattern), dtypes.pop() if len(dtypes) == 1 else torch.float32)
            self.add(Pick(out, sources, _runs(places.tolist(), columns.tolist())))
            self._known[key] = out
        value: Value = self._known[key]
        return value


def _runs(sources: list[int], columns: list[int]) -> tuple[Run, ...]:
    runs, start = [], 0
    while start < len(columns):
        end = start + 1
        step = columns[end] - columns[start] if end < len(columns) and sources[end] == sources[start] else 1
        while end < len(columns) and sources[end] == sources[start] and columns[end] - columns[end - 1] == step:
            end += 1
        runs.append(Run(sources[start], columns[start], step, end - start))
        start = end
    return tuple(runs)
