"""Launching kernels: one at a time, or many in a row without coming back to Python.

Weights stream through the caches and evict the interpreter, so Python between two linear layers runs
several times slower than usual. A program is recorded once, and a step only fills in its variables.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pagedllm_kernels.cpu.simd import advance
from pagedllm_kernels.cpu.threads import (
    address_of,
    call_function,
    call_kernel,
    claim,
    compile_kernel,
    observe,
    run_on_threads,
)

# A row of a program: the kernel's task counter and arguments, then its address, whether a barrier follows, and
# the threads that have reached it.
_ROW = 32
_KERNEL, _BARRIER, _DONE = range(_ROW - 3, _ROW)
_SPINS_BEFORE_YIELDING = 2000

# An op's ending: its result is stored, added to the output, packed, or multiplied by an activation and packed.
STORE, ADD, PACK, SILU, GELU = range(5)


class Variable(NamedTuple):
    """An argument that is given each time the program runs."""

    number: int


Argument = int | Variable


class Op(NamedTuple):
    """The kernel finds its task counter in `args[0]`, and the arguments after that."""

    kernel: Any
    arguments: tuple[Argument, ...]


def launch(op: Op) -> None:
    """Run an op that has no variables. The caller keeps its tensors alive."""
    block = array("q", (0, *op.arguments))  # type: ignore[type-var]
    run_on_threads(op.kernel, block.buffer_info()[0])


class Program:
    """A sequence of stages. The ops of a stage are independent, so no thread waits between them."""

    def __init__(self, stages: Sequence[Sequence[Op]]) -> None:
        ops = [op for stage in stages for op in stage]
        self._table = np.zeros((1 + len(ops), _ROW), np.int64)
        self._table[0, :3] = len(ops), address_of("omp_get_num_threads"), address_of("sched_yield")
        self._table[np.cumsum([len(stage) for stage in stages if stage]), _BARRIER] = True
        holes = []
        for row, op in enumerate(ops, 1):
            self._table[row, _KERNEL] = op.kernel.address
            for column, argument in enumerate(op.arguments, 1):
                if isinstance(argument, Variable):
                    holes.append((row * _ROW + column, argument.number))
                else:
                    self._table[row, column] = argument
        self._places, self._numbers = np.array(holes, np.int64).reshape(-1, 2).T

    def run(self, values: Sequence[int]) -> None:
        """Run the stages in order, with `values[n]` for `Variable(n)`. Several threads may do so at once."""
        table = self._table.flatten()
        table[self._places] = np.array(values, np.int64)[self._numbers]
        run_on_threads(_kernel(), table.ctypes.data)


@functools.cache
def _kernel() -> Any:
    def program(table: Any) -> None:
        threads = call_function(table[1])
        for number in range(1, table[0] + 1):
            row = advance(table, number * _ROW)
            call_kernel(row[_KERNEL], row)
            if not row[_BARRIER]:
                continue
            # OpenMP's own barrier goes to sleep at once if the process has more threads than cores.
            claim(advance(row, _DONE))
            spins = 0
            while observe(advance(row, _DONE)) < threads:
                spins += 1
                if spins > _SPINS_BEFORE_YIELDING:
                    call_function(table[2])

    return compile_kernel(program)
