"""Integer arithmetic, as Triton source, that gives known numbers for the lanes of a tile.

Triton can tell from a quotient and a remainder which lanes are neighbours in memory, and loads those together. It can
tell nothing from a table, so that is the last resort.
"""

import numpy as np

_MOST_PIECES = 6


class Formulas:
    def __init__(self) -> None:
        self.table: list[int] = []  # the kernel's argument of that name

    def of_grid(self, values: np.ndarray, needed: np.ndarray, row: str, column: str) -> str:
        """It gives `values[row, column]` wherever that is `needed`, and anything elsewhere."""
        rows, columns = values.shape
        if rows == 1 or columns == 1:
            return self._of_line(values.ravel(), needed.ravel(), column if rows == 1 else row)
        if (repeated := _repeated(values, needed)) is not None:
            stride, first, first_needed = repeated
            return _sum(_times(row, stride), self._of_line(first, first_needed, column))
        return self._of_line(values.ravel(), needed.ravel(), f"({row} * {columns} + {column})")

    def _of_line(self, values: np.ndarray, needed: np.ndarray, lane: str) -> str:
        pieces, length = _pieces(np.flatnonzero(needed), values[needed], lane), len(values)
        if pieces is None or len(pieces) > 1:
            for period in (np.flatnonzero(length % np.arange(2, length // 2 + 1) == 0) + 2).tolist():
                if (repeated := _repeated(values.reshape(-1, period), needed.reshape(-1, period))) is not None:
                    stride, first, first_needed = repeated
                    inner = self._of_line(first, first_needed, f"({lane} % {period})")
                    return _sum(_times(f"{lane} // {period}", stride), inner)
        if pieces is None:
            self.table += values.tolist()
            return f"tl.load(table + {len(self.table) - length} + {lane}, mask={lane} < {length}, other=0)"
        start, formula = pieces.pop()
        for earlier_start, earlier in reversed(pieces):
            start, formula = earlier_start, f"tl.where({lane} < {start}, {earlier}, {formula})"
        return formula


def common(values: np.ndarray, needed: np.ndarray, axis: int) -> np.ndarray | None:
    """The one number that is needed along `axis`, or -1 where none is. `None` if there are several anywhere."""
    first = np.take_along_axis(values, needed.argmax(axis, keepdims=True), axis)
    return None if (needed & (values != first)).any() else np.where(needed.any(axis, keepdims=True), first, -1)


def _repeated(values: np.ndarray, needed: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
    """If each row is the one before plus a stride: that, the first row, and where it is needed."""
    fullest = needed.sum(0).argmax()
    rows, stride = np.flatnonzero(needed[:, fullest]), 0
    if len(rows) > 1:
        stride = int((values[rows[1], fullest] - values[rows[0], fullest]) // (rows[1] - rows[0]))
    first = common(values - stride * np.arange(len(values))[:, None], needed, 0)
    return None if first is None else (stride, first[0], np.asarray(needed.any(0)))


def _pieces(lanes: np.ndarray, values: np.ndarray, lane: str) -> list[tuple[int, str]] | None:
    """The first lane and the formula of each straight piece, if there are few."""
    pieces: list[tuple[int, str]] = []
    while len(lanes):
        if len(pieces) == _MOST_PIECES:
            return None
        step = int((values[1] - values[0]) // (lanes[1] - lanes[0])) if len(lanes) > 1 else 0
        offset = int(values[0] - step * lanes[0])
        pieces.append((int(lanes[0]), _sum(_times(lane, step), str(offset))))
        bends = np.flatnonzero(values != offset + step * lanes)
        end = bends[0] if len(bends) else len(lanes)
        lanes, values = lanes[end:], values[end:]
    return pieces


def _times(formula: str, factor: int) -> str:
    return "0" if factor == 0 else formula if factor == 1 else f"{formula} * {factor}"


def _sum(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"
