"""Where a line of generated source stands, and which columns of a value it is about."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pagedllm_kernels.gpu.rowwise.formulas import common

ROWS, COLUMNS = 0, 1
_SHAPES = "[None, :, None]", "[None, None, :]"


class Scope:
    """A block of source. It joins its parent only when it is closed, so the parent can still gain lines before it."""

    def __init__(self, parent: "Scope | None" = None, header: str = "") -> None:
        self.parent, self._header = parent, header
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.lines: list[str] = []
        self.last: list[str] = []  # the stores of results, since no load can start before a store above it

    def close(self) -> None:
        assert self.parent is not None
        self.parent.lines += [self._header, *(f"    {line}" for line in self.lines + self.last)]


class Axis(NamedTuple):
    """A variable that holds `tile` lanes, of which those under `length` are live."""

    name: str
    length: int
    tile: int
    scope: Scope

    @property
    def live(self) -> str:
        return f"({self.name} < {self.length})"


def define(axis: Axis, dimension: int, start: str = "") -> Axis:
    lanes = f"tl.arange(0, {axis.tile}){_SHAPES[dimension]}"
    axis.scope.lines.append(f"{axis.name} = {start} + {lanes}" if start else f"{axis.name} = {lanes}")
    return axis


class View(NamedTuple):
    """For each row and column of a grid, the column of a value that is needed there, or -1."""

    places: np.ndarray
    rows: Axis | None
    columns: Axis | None

    @classmethod
    def whole(cls, rows: Axis, columns: Axis) -> "View":
        return cls(np.arange(rows.length * columns.length).reshape(rows.length, -1), rows, columns)

    @property
    def needed(self) -> np.ndarray:
        return self.places >= 0

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis in (self.rows, self.columns) if axis is not None]

    def at(self, places: np.ndarray) -> "View":
        return self._replace(places=np.where(self.needed, places, -1))

    def narrowed(self) -> "View":
        """Without the axes along which it does not change, so that a row's sum is found once.

        Equal rows are kept, unless they are one number. Threads load them again sooner than they could pass them on.
        """
        if (places := common(self.places, self.needed, COLUMNS)) is None:
            return self if len(self.places) > 1 else self._replace(rows=None)
        single = common(places, places >= 0, ROWS)
        return View(places, self.rows, None) if single is None else View(single, None, None)


def innermost(outermost: Scope, axes: Iterable[Axis]) -> Scope:
    return max([outermost, *(axis.scope for axis in axes)], key=lambda scope: scope.depth)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
