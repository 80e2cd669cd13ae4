"""One allocation for all of a program's values. A value that is no longer read leaves its place to a later one."""

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.cpu.launches import Variable

_LINE = 16  # floats


class Workspace:
    def __init__(self, variables: int) -> None:
        """The program has so many `variables` already."""
        self.variables = variables
        self._sizes: dict[Variable, tuple[int, int]] = {}
        self._free: list[Variable] = []
        self._table: np.ndarray | None = None

    def new_variable(self) -> Variable:
        self.variables += 1
        return Variable(self.variables - 1)

    def take(self, per_row: int, fixed: int = 0) -> Variable:
        """The address of so many floats for each row, and `fixed` more."""
        for variable in reversed(self._free):  # the latest is the likeliest to be in the cache
            if self._sizes[variable] == (per_row, fixed):
                self._free.remove(variable)
                return variable
        self._sizes[variable := self.new_variable()] = per_row, fixed
        self._table = None
        return variable

    def give_back(self, variable: Variable) -> None:
        self._free.append(variable)

    def allocate(self, rows: int, variables: np.ndarray) -> Tensor:
        """Uninitialised fp32 memory, whose addresses it writes to `variables`. Each is aligned to a cache line."""
        if self._table is None:
            self._table = np.array([(variable.number, *size) for variable, size in self._sizes.items()], np.int64).T
        numbers, per_row, fixed = self._table
        sizes = -(-(rows * per_row + fixed) // _LINE) * _LINE
        ends = np.cumsum(sizes)
        # A row's last vector may read past its end.
        memory = torch.empty(int(ends[-1]) + _LINE, dtype=torch.float32, device="cpu")
        variables[numbers] = memory.data_ptr() + 4 * (ends - sizes)
        return memory
