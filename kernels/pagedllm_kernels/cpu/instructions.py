"""A `Rowwise` step, as instructions for the kernel in `rowwise.py`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pagedllm_kernels.cpu.launches import Variable
from pagedllm_kernels.cpu.rowwise import CONSTANT, NAMES, OPERANDS, OUTSIDE, OWN
from pagedllm_kernels.cpu.simd import LANES
from pagedllm_kernels.cpu.ties import RANK
from pagedllm_kernels.program import Load, Map, Pick, Put, Reduce, RowOp, Run, Take, Top, Value, reads

Place = tuple[int, int, int]
_LINE = 16  # floats


class Instructions:
    """It keeps alive all that its table points to."""

    def __init__(
        self,
        ops: Sequence[RowOp],
        outside: Mapping[Value, Variable],
        weight: Callable[[Tensor], Variable],
    ) -> None:
        """`outside` has the values that it reads from outside or leaves there."""
        self._rows: list[list[int]] = []
        self._held: list[np.ndarray] = []
        self._places: dict[Value, Place] = {value: (OUTSIDE, at.number, value.width) for value, at in outside.items()}
        self._free: dict[int, list[Place]] = {}
        self.own_bytes = 0
        operands = [reads(op) for op in ops]
        last_reader = {value: op for op, values in zip(ops, operands, strict=True) for value in values}
        for op, values in zip(ops, operands, strict=True):
            target = self._places.get(op.out)
            # Its last vector would run over into the next token's row.
            spills = isinstance(op, Map) and op.out.width % LANES > 0
            if target is None or spills:
                self._places[op.out] = self._own(op.out.width)
            self._translate(op, weight)
            if target is not None and spills:
                self._add("load_float32", op.out.width, target, self._places[op.out])
            for value in dict.fromkeys(values):
                if last_reader[value] is op and self._places[value][0] == OWN:
                    self._free.setdefault(value.width, []).append(self._places[value])
        self._table = np.array(self._rows, np.int64)
        self.address, self.count = self._table.ctypes.data, len(self._rows)

    def _own(self, width: int) -> Place:
        if self._free.get(width):
            return self._free[width].pop()
        start, self.own_bytes = self.own_bytes, self.own_bytes + -(-width // _LINE) * _LINE * 4
        return OWN, start, 0

    def _translate(self, op: RowOp, weight: Callable[[Tensor], Variable]) -> None:
        add, places = functools.partial(self._add, width=op.out.width, out=self._places[op.out]), self._places
        match op:
            case Map(_, name, operands):
                given = [places[each] if isinstance(each, Value) else self._constant(each) for each in operands]
                self._add(name, op.out.width, places[op.out], *given)
            case Load(_, tensor):
                add(f"load_{str(tensor.dtype).removeprefix('torch.')}", a=(OUTSIDE, weight(tensor).number, 0))
            case Pick(_, sources, runs):
                for source, table in zip(sources, _tables(runs, len(sources)), strict=True):
                    add("pick", a=places[source], sizes=(self._hold(table), len(table)))
            case Reduce(out, name, x):
                add(name, a=places[x], sizes=(x.width // out.width,))
            case Top(out, x, groups):
                add("top", a=places[x], b=(CONSTANT, RANK, 0), sizes=(groups, x.width // groups, out.width // groups))
            case Take(out, x, chosen, groups):
                add("take", a=places[x], b=places[chosen], sizes=(groups, x.width // groups, out.width // groups))
            case Put(_, x, chosen, values, groups):
                sizes = groups, x.width // groups, chosen.width // groups
                add("put", a=places[x], b=places[chosen], c=places[values], sizes=sizes)

    def _add(
        self,
        name: str,
        width: int,
        out: Place,
        a: Place,
        b: Place = (OWN, 0, 0),
        c: Place = (OWN, 0, 0),
        sizes: Sequence[int] = (),
    ) -> None:
        self._rows.append([*(NAMES.index(name), width, *sizes, 0, 0, 0)[:OPERANDS], *out, *a, *b, *c])

    def _constant(self, value: float) -> Place:
        return CONSTANT, self._hold(np.full(LANES, value, np.float32)), 0

    def _hold(self, array: Any) -> int:
        self._held.append(array)
        return int(array.ctypes.data)


@functools.lru_cache(256)
def _tables(runs: tuple[Run, ...], sources: int) -> list[np.ndarray]:
    """The runs of each source. Layers of one kind share them."""
    table = np.array(runs, np.int64)
    owners, lengths = table[:, 0].copy(), table[:, 3]
    table[:, 0] = lengths.cumsum() - lengths
    return [table[owners == source] for source in range(sources)]
