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
    release,
    run_on_threads,
)

# A row of a program: the kernel's task counter and arguments, then its address. A stage's first row also has the
# number of its ops, of the threads that are in it, and of those that have left it.
_ROW = 48
_KERNEL, _OPS, _INSIDE, _LEFT = range(_ROW - 4, _ROW)
_SPINS_BEFORE_YIELDING = 2000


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


class Launches:
    """A sequence of stages. The ops of a stage are independent, so no thread waits between them."""

    def __init__(self, stages: Sequence[Sequence[Op]]) -> None:
        ops = [op for stage in stages for op in stage]
        self._table = np.zeros((1 + len(ops), _ROW), np.int64)
        self._table[0, :2] = len(ops), address_of("sched_yield")
        sizes = [len(stage) for stage in stages if stage]
        self._table[np.cumsum([1, *sizes[:-1]]), _OPS] = sizes
        holes = []
        for row, op in enumerate(ops, 1):
            self._table[row, _KERNEL] = op.kernel.address
            for column, argument in enumerate(op.arguments, 1):
                if isinstance(argument, Variable):
                    holes.append((row * _ROW + column, argument.number))
                else:
                    self._table[row, column] = argument
        self._places, self._numbers = np.array(holes, np.int64).reshape(-1, 2).T

    def run(self, values: Sequence[int] | np.ndarray) -> None:
        """Run the stages in order, with `values[n]` for `Variable(n)`. Several threads may do so at once."""
        table = self._table.flatten()
        table[self._places] = np.asarray(values, np.int64)[self._numbers]
        run_on_threads(_kernel(), table.ctypes.data)


@functools.cache
def _kernel() -> Any:
    def program(table: Any) -> None:
        number = 1
        while number <= table[0]:
            # A thread leaves a stage when no task is left to take, so the stage is done once all who entered have
            # left. Unlike at a barrier, no one waits for a thread that lost its core between two stages.
            inside, left = advance(table, number * _ROW + _INSIDE), advance(table, number * _ROW + _LEFT)
            end = number + table[number * _ROW + _OPS]
            claim(inside)
            # A late thread must not look for tasks: the stage's work space may belong to a later one by now.
            if not observe(left):
                for row in range(number, end):
                    call_kernel(table[row * _ROW + _KERNEL], advance(table, row * _ROW))
                claim(left)
            number = end
            release(inside)
            spins = 0
            while observe(inside):
                spins += 1
                if spins > _SPINS_BEFORE_YIELDING:
                    call_function(table[1])

    return compile_kernel(program)
