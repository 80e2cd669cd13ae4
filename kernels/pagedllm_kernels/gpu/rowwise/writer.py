"""Writing the source that computes a value at some of its columns."""

import collections
import itertools
import math

import numpy as np

from pagedllm_kernels.gpu.rowwise.form import Form
from pagedllm_kernels.gpu.rowwise.formulas import Formulas
from pagedllm_kernels.gpu.rowwise.functions import MAPS
from pagedllm_kernels.gpu.rowwise.scopes import COLUMNS, ROWS, Axis, Scope, View, define, innermost, power_of_two
from pagedllm_kernels.program import Load, Map, Pick, Put, Reduce, Take, Top, Value, reads

# Many short runs, such as each column's experts, are added term by term instead of across lanes.
_MOST_TERMS = 16
# Picks of picks could ask for a value exponentially often. Past this, it is computed once and stored.
_MOST_VIEWS = 2 * _MOST_TERMS + 8
_NEUTRAL = {"sum": "0.0", "max": '-float("inf")'}
_JOINS = {"sum": MAPS["add"], "max": MAPS["maximum"]}


class Writer:
    """In the source, `token` holds the program's tokens, and `live` says which of them exist."""

    def __init__(self, form: Form, most_lanes: int) -> None:
        """A tile has at most so many lanes for each token, where it can be cut."""
        self._form, self._most_lanes = form, most_lanes
        self._ops = {op.out: op for op in form.ops}
        self._numbers = itertools.count()
        self._stored: dict[Value, int] = {}  # where each starts in a token's scratch
        self.formulas = Formulas()
        self.scratch_width = 0
        self.widest = 1  # tile, in lanes for each token
        self.split_loads = 0
        self.joins_tiles = False  # whether a sum or the scratch memory serves all of a token's tiles
        self.begin(Scope())

    def begin(self, root: Scope) -> None:
        """What follows goes into `root`, and uses no variable from before."""
        self.root = root
        self._known: dict[tuple[object, ...], str] = {}
        self._views: collections.Counter[Value] = collections.Counter()
        self._axes: dict[tuple[int, int], Axis] = {}

    def axis(self, dimension: int, length: int, most: int, within: Scope) -> Axis:
        """If its lanes are more than `most`, its scope is a loop, which the caller closes."""
        if length > most:
            start = self.name("start")
            loop = Scope(within, f"for {start} in range(0, {length}, {most}):")
            return define(Axis(self.name("lanes"), length, most, loop), dimension, start)
        if (dimension, length) not in self._axes:
            lanes = Axis(self.name("lanes"), length, power_of_two(length), self.root)
            self._axes[dimension, length] = define(lanes, dimension)
        return self._axes[dimension, length]

    def grid(self, count: int, length: int) -> tuple[Axis, Axis]:
        """The axes of so many rows of this length."""
        rows = self.axis(ROWS, count, max(1, self._most_lanes // power_of_two(length)), self.root)
        return rows, self.axis(COLUMNS, length, self._most_lanes, rows.scope)

    def close(self, *axes: Axis) -> None:
        for axis in reversed(axes):
            if axis.tile < axis.length:
                axis.scope.close()

    def rows_of(self, value: Value) -> int:
        """In how many rows to lay it out, so that each needs one result of the nearest `Reduce` into groups."""
        waiting, seen = collections.deque([value]), set()
        while waiting:
            if (op := self._ops.get(waiting.popleft())) is None or op.out in seen or isinstance(op, Top):
                continue
            if isinstance(op, Reduce) and not _by_terms(op) and op.out.width > 1 and value.width % op.out.width == 0:
                return op.out.width
            seen.add(op.out)
            waiting += [op.places] if isinstance(op, Take) else reads(op)
        return 1

    def store(self, start: str, value: Value, rows: Axis, columns: Axis) -> str:
        """The line that stores all of it from the pointer `start` on."""
        name = self.compute(value, View.whole(rows, columns))
        self.widest = max(self.widest, rows.tile * columns.tile)
        pointers = f"{start} + ({rows.name} * {columns.length} + {columns.name})"
        return f"tl.store({pointers}, {name}, mask=live & {rows.live} & {columns.live})"

    def compute(self, value: Value, view: View) -> str:
        """A variable that holds it in fp32. It is defined outside every loop that it does not depend on."""
        view = view.narrowed()
        key = value, *(axis.name for axis in view.axes), view.places.tobytes()
        if key not in self._known:
            self._views[value] += 1
            self._known[key] = self._assign(view, self._expression(value, view))
        return self._known[key]

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _assign(self, view: View, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = self.name("v")
        innermost(self.root, view.axes).lines.append(f"{name} = {expression}")
        return name

    def _expression(self, value: Value, view: View) -> str:
        op = self._ops.get(value)
        if isinstance(op, Load) or (value not in self._stored and self._views[value] <= _MOST_VIEWS):
            match op:
                case Map(out, name, operands):
                    return MAPS[name].format(*self._operands(out, operands, view))
                case Pick():
                    return self._pick(op, view)
                case Reduce() if _by_terms(op):
                    return self._join_terms(op, view)
                case Reduce() if view.columns is None:
                    return self._reduce(op, view)
                case Take(out, x, places, groups):
                    count = x.width // groups
                    starts = self._formula(view, view.places // (out.width // groups) * count)
                    return self._load(x, view, f"{starts} + inside({self.compute(places, view)}, {count})")
                case Put():
                    return self._put(op, view)
        return self._load(value, view, self._formula(view, view.places))

    def _operands(self, out: Value, operands: tuple[Value | float, ...], view: View) -> list[str]:
        # The latest first. That is a norm's weight, which is then on its way while the sum is found.
        values = sorted({each for each in operands if isinstance(each, Value)}, key=lambda each: -each.number)
        names = {value: self.compute(value, view) for value in values}
        return [
            names[each] if isinstance(each, Value) else f"(zero + constant{out.number}_{place})"
            for place, each in enumerate(operands)
        ]

    def _pick(self, op: Pick, view: View) -> str:
        runs = np.array(op.runs)
        sources, starts, steps, lengths = runs[np.repeat(np.arange(len(runs)), runs[:, 3])].T
        firsts = np.repeat(np.cumsum(runs[:, 3]) - runs[:, 3], runs[:, 3])
        columns = (starts + steps * (np.arange(len(lengths)) - firsts))[view.places]
        owners, result = np.array([source.number for source in op.sources])[sources[view.places]], ""
        for source in dict.fromkeys(op.sources):
            if (own := view.needed & (owners == source.number)).any():
                name = self.compute(source, view.at(np.where(own, columns, -1)))
                if result:
                    name = self._assign(view, f"tl.where({self._formula(view, own)} != 0, {name}, {result})")
                result = name
        return result

    def _join_terms(self, op: Reduce, view: View) -> str:
        length = op.x.width // op.out.width
        result, *terms = (self.compute(op.x, view.at(view.places * length + place)) for place in range(length))
        for term in terms:
            result = self._assign(view, _JOINS[op.name].format(result, term))
        return result

    def _reduce(self, op: Reduce, view: View) -> str:
        length, scope = op.x.width // op.out.width, innermost(self.root, view.axes)
        height, neutral = view.rows.tile if view.rows else 1, _NEUTRAL[op.name]
        columns = self.axis(COLUMNS, length, max(1, self._most_lanes // height), scope)
        self.widest = max(self.widest, height * columns.tile)
        self.joins_tiles |= view.rows is None
        runs = np.where(view.needed, view.places * length + np.arange(length), -1)
        terms = f"tl.where({columns.live}, {self.compute(op.x, View(runs, view.rows, columns))}, {neutral})"
        if columns.tile < length:
            total = self.name("total")
            scope.lines.append(f"{total} = tl.full([TOKENS, {height}, {columns.tile}], {neutral}, tl.float32)")
            columns.scope.lines.append(f"{total} = {_JOINS[op.name].format(total, terms)}")
            self.close(columns)
            terms = total
        return f"row_{op.name}({terms})"

    def _put(self, op: Put, view: View) -> str:
        length, count = op.x.width // op.groups, op.places.width // op.groups
        result, own = self.compute(op.x, view), self._formula(view, view.places % length)
        for number in range(count):
            chosen = view.at(view.places // length * count + number)
            place, new = self.compute(op.places, chosen), self.compute(op.values, chosen)
            result = self._assign(view, f"tl.where({place} == {own}, {new}, {result})")
        return result

    def _load(self, value: Value, view: View, offsets: str) -> str:
        conditions = [axis.live for axis in view.axes]
        if not view.needed.all():
            conditions.append(self._is_needed(view))
        if isinstance(self._ops.get(value), Load):
            start, mask = f"weight{value.number} + origin", " & ".join(["(origin == 0)", *conditions])
        else:
            start = self._scratch(value) if value in self._ops else f"x{value.number} + token * {value.width}"
            mask = " & ".join(["live", *conditions])
        if view.rows and view.columns:
            start += f" + {view.rows.name} * 0"  # the offsets may be the same in every row
        if value in self._form.split:
            self.split_loads += 1
            stride = f"tokens.to(tl.int64) * {value.width}"
            return f"load_sum({start} + ({offsets}), {mask}, splits{value.number}, {stride})"
        return f"tl.load({start} + ({offsets}), mask={mask}, other=0).to(tl.float32)"

    def _is_needed(self, view: View) -> str:
        condition = f"({self._formula(view._replace(places=np.zeros_like(view.places)), view.needed)} != 0)"
        changes = np.flatnonzero(np.diff(view.needed).any(0)) + 1
        if view.columns is None or not len(changes):
            return condition
        # Triton loads neighbours together only if it knows that they share a mask, which it cannot always see.
        run = math.gcd(view.columns.tile, view.columns.length, *changes.tolist())
        return f"tl.max_constancy({condition}, [1, 1, {run}])"

    def _formula(self, view: View, values: np.ndarray) -> str:
        row, column = (axis.name if axis else "0" for axis in (view.rows, view.columns))
        return self.formulas.of_grid(values.astype(np.int64), view.needed, row, column)

    def _scratch(self, value: Value) -> str:
        """The pointer to it in scratch memory. The first call puts it there."""
        if value not in self._stored:
            op, offset, self.joins_tiles = self._ops[value], self.scratch_width, True
            self.scratch_width += -(-value.width // 4) * 4  # so that the next is aligned
            start = f"scratch + token * SCRATCH + {offset}"
            if isinstance(op, Top):
                self._store_top(start, op)
            else:
                self._views[value], count = 0, self.rows_of(value)
                rows, columns = self.grid(count, value.width // count)
                line = self.store(start, value, rows, columns)
                innermost(self.root, (rows, columns)).lines.append(line)
                self.close(rows, columns)
            self.root.lines.append("tl.debug_barrier()")
            self._stored[value] = offset
        return f"scratch + token * SCRATCH + {self._stored[value]}"

    def _store_top(self, start: str, op: Top) -> None:
        length, top = op.x.width // op.groups, op.out.width // op.groups
        rows = self.axis(ROWS, op.groups, max(1, self._most_lanes // power_of_two(length)), self.root)
        columns = self.axis(COLUMNS, length, length, rows.scope)
        self.widest = max(self.widest, rows.tile * columns.tile)
        x = self.compute(op.x, View.whole(rows, columns))
        arguments = f"{start} + {rows.name} * {top}, live & {rows.live}, {x}, {columns.name}, {length}, {top}"
        rows.scope.lines.append(f"store_top({arguments})")
        self.close(rows)


def _by_terms(op: Reduce) -> bool:
    length = op.x.width // op.out.width
    return length == 1 or (length <= _MOST_TERMS and 4 * length <= op.out.width)
