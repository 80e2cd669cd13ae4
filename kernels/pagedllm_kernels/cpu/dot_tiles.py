"""The two tiles of a linear layer: a few rows by `LANES` columns, through one piece of the depth.

Each row and column has four sums, one for each place in a quad. Each takes its products in order, and at the end of the
piece the four are added in one fixed way. That holds in both tiles and for any number of rows, so a row's bits never
depend on the other rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import I64, LANES, VECTOR, emit_load, emit_pick, emit_store
from pagedllm_kernels.cpu.tiles import emit_accumulate, emit_cases, emit_opaque, emit_pin, emit_prefetch
from pagedllm_kernels.cpu.units import IS_AMD, UNIT
from pagedllm_kernels.cpu.unpacking import FORMATS, QUAD, SLOTS, Format, emit_join, emit_table, emit_within

# Slot `s` of vector `v` holds column `s * VECTORS + v`, so that the totals come out in the columns' order.
VECTORS = 4
# A weight's group is `place * reciprocal >> RECIPROCAL_BITS`, as a division would be too slow.
RECIPROCAL_BITS = 40
# What a tile does to the numbers that it unpacks: nothing, multiply by scales, or first take zero points off too.
UNSCALED, SCALED, SHIFTED = range(3)

_FLOATS, _BYTES, _NUMBER = types.CPointer(types.float32), types.CPointer(types.uint8), types.int64
_ZERO = ir.Constant(VECTOR, [0.0] * LANES)
# (rows, length, x, x's stride, copy, addend, its stride, out, ahead, the bytes between the tile's columns, pace)
_Work = types.Tuple((_NUMBER, _NUMBER, _FLOATS, _NUMBER, _FLOATS, _FLOATS, _NUMBER, _FLOATS, _BYTES, _NUMBER, _NUMBER))


class _Strided:
    """Addresses a `stride` apart, as x86 forms them for free from a pointer to every fourth."""

    def __init__(self, builder: Any, start: Any, stride: Any, count: int) -> None:
        self._builder = builder
        self._offsets = [I64(0), *(emit_opaque(builder, builder.mul(stride, I64(n))) for n in range(1, min(count, 4)))]
        self.starts = [builder.gep(start, [builder.mul(stride, I64(n))]) for n in range(0, count, 4)]

    def at(self, pointers: list[Any], number: int, offset: int) -> Any:
        return self._builder.gep(self._builder.gep(pointers[number // 4], [self._offsets[number % 4]]), [I64(offset)])


class _Tile:
    """The loop that both tiles share, for so many `rows`."""

    def __init__(self, builder: Any, work: Any, rows: int, kind: Format, only_pass: bool = False) -> None:
        self._builder, self._rows, self._kind = builder, rows, kind
        # Weights that pass by once then leave the interpreter in the caches. On Intel, the hint would also skip L2.
        self._once = only_pass and IS_AMD
        fields = [builder.extract_value(work, index) for index in range(1, len(_Work))]
        self._length, x, x_stride, self.copy, *self._ends, self._ahead, self.stride, self._pace = fields
        self._x = _Strided(builder, x, x_stride, rows)

    def run(self, starts: list[tuple[Any, int]], turn: Callable[[Any, list[Any]], None]) -> None:
        """Call `turn(number, pointers)` for each step. `starts` has each pointer's start, and its move in a step."""
        builder, step, own = self._builder, self._kind.step, len(self._x.starts)
        pointers, moves = zip(*((start, step) for start in self._x.starts), *starts, strict=True)

        def body(number: Any, carried: list[Any]) -> list[Any]:
            places = [emit_opaque(builder, place) for place in carried[: len(pointers)]]
            self._inputs, self._sums = places[:own], carried[len(pointers) :]
            self._prefetch(emit_opaque(builder, number))
            turn(number, places[own:])
            return [builder.gep(place, [I64(move)]) for place, move in zip(places, moves, strict=True)] + self._sums

        initial = [*pointers, *[_ZERO] * (self._rows * VECTORS)]
        sums = emit_accumulate(builder, builder.udiv(self._length, I64(step)), initial, body)[len(pointers) :]
        addend, addend_stride, out = self._ends
        for row in range(self._rows):
            before = emit_load(builder, builder.gep(addend, [builder.mul(addend_stride, I64(row))]), types.float32)
            after = builder.fadd(before, _add_quads(builder, sums[row * VECTORS : (row + 1) * VECTORS]))
            emit_store(builder, builder.gep(out, [I64(row * LANES)]), after)

    def _prefetch(self, number: Any) -> None:
        """As many lines as a step's weights fill. The columns take turns, and each moves on by the pace."""
        builder, lines = self._builder, LANES * self._kind.step * self._kind.bits // 512
        done = builder.mul(number, I64(lines))
        across = builder.mul(builder.urem(done, I64(LANES)), self.stride)
        place = builder.gep(self._ahead, [builder.add(across, builder.mul(builder.udiv(done, I64(LANES)), self._pace))])
        for _ in range(lines):
            emit_prefetch(builder, place, self._once)
            place = emit_opaque(builder, builder.gep(place, [self.stride]))

    def inputs(self, quad: int) -> list[Any]:
        """That quad of each row, in every slot."""
        places = (self._x.at(self._inputs, row, quad * QUAD) for row in range(self._rows))
        loaded = (emit_load(self._builder, place, types.float32, QUAD) for place in places)
        return [emit_pick(self._builder, each, each, [*range(QUAD)] * SLOTS) for each in loaded]

    def add(self, inputs: list[Any], vector: int, weights: Any) -> None:
        for row, values in enumerate(inputs):
            which = row * VECTORS + vector
            sums = self._kind.multiply(self._builder, values, weights, self._sums[which])
            self._sums[which] = emit_pin(self._builder, sums)


def _add_quads(builder: Any, vectors: list[Any]) -> Any:
    """In each slot, the totals of that slot of four vectors."""
    for low in ((0, 4, 1, 5), (0, 1, 4, 5)):
        vectors = [
            builder.fadd(emit_within(builder, a, b, low), emit_within(builder, a, b, [place + 2 for place in low]))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@intrinsic(prefer_literal=True)
def unpacking_tile(_: Any, form: Any, scaling: Any, keeps: Any, work: Any, source: Any) -> Any:
    """`out[:rows] = addend[:rows] + x[:rows, :length] @ weights.T`. If it `keeps` them, it unpacks them into `copy`.

    `form`, a place in `FORMATS`, and `scaling` are constants. `source` is (weights, scales, zeros, table, the place of
    the first weight in its group, the reciprocal of a group). Scales and zeros are `[groups, LANES]`, and make up for
    the format's `factor`. With a `pace` of 64 it prefetches a whole tile at `ahead`, and with less, a part of one.
    """
    kind = FORMATS[form.literal_value]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        start, scales, zeros, table, offset, reciprocal = (builder.extract_value(args[4], n) for n in range(6))
        table = emit_table(builder, table) if kind.name == "table4" else None
        slot = ir.VectorType(ir.IntType(8), 16).as_pointer()

        def quads(columns: _Strided, pointers: list[Any], vector: int, group: Any) -> Iterator[Any]:
            def of_group(values: Any) -> Any:
                loaded = emit_load(builder, builder.gep(values, [group]), types.float32)
                return emit_within(builder, loaded, loaded, [vector] * QUAD)

            scale, zero = (
                of_group(each) if scaling.literal_value >= least else None
                for each, least in ((scales, SCALED), (zeros, SHIFTED))
            )
            for first in range(0, kind.step * kind.bits // 8, 16):
                places = (columns.at(pointers, column, first) for column in range(vector, LANES, VECTORS))
                raw = emit_join(builder, [builder.load(builder.bitcast(place, slot), align=1) for place in places])
                for numbers in kind.unpack(builder, emit_pin(builder, raw), table):
                    numbers = numbers if zero is None else builder.fsub(numbers, zero)
                    yield numbers if scale is None else builder.fmul(numbers, scale)

        def tile_of(rows: int, stores: bool) -> None:
            tile = _Tile(builder, args[3], rows, kind, only_pass=not stores)
            columns = _Strided(builder, start, tile.stride, LANES)
            # So many vectors take turns, which hides the sums' latency, as far as the registers allow.
            together = VECTORS // (1 + (rows > 1 and kind.bits < 16)) // (1 + (kind.bits == 4))

            def turn(number: Any, pointers: list[Any]) -> None:
                place = builder.add(offset, builder.mul(number, I64(kind.step)))
                group = builder.mul(builder.lshr(builder.mul(place, reciprocal), I64(RECIPROCAL_BITS)), I64(LANES))
                for first in range(0, VECTORS, together):
                    sources = {v: quads(columns, pointers, v, group) for v in range(first, first + together)}
                    for quad in range(kind.step // QUAD):
                        inputs = tile.inputs(quad)
                        for vector, each in sources.items():
                            weights = next(each)
                            if stores:
                                target = builder.gep(pointers[-1], [I64((quad * VECTORS + vector) * LANES)])
                                emit_store(builder, target, weights)
                            tile.add(inputs, vector, weights)

            moves = [(each, kind.step * kind.bits // 8) for each in columns.starts]
            tile.run(moves + [(tile.copy, kind.step * LANES)] * stores, turn)

        # Only a full tile is ever followed by others.
        most = UNIT.unpacking_rows
        for case in emit_cases(builder, builder.add(builder.extract_value(args[3], 0), args[2]), range(1, most + 2)):
            tile_of(min(case, most), case > most)

    sources = types.Tuple((_BYTES, _FLOATS, _FLOATS, _FLOATS, _NUMBER, _NUMBER))
    return types.void(form, scaling, _NUMBER, _Work, sources), emit


@intrinsic(prefer_literal=True)
def unpacked_tile(_: Any, form: Any, work: Any) -> Any:
    """As `unpacking_tile`, with the weights that it has left in `copy`."""
    kind = FORMATS[form.literal_value]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        def tile_of(rows: int) -> None:
            tile = _Tile(builder, args[1], rows, kind)

            def turn(_: Any, pointers: list[Any]) -> None:
                for quad in range(kind.step // QUAD):
                    inputs = tile.inputs(quad)
                    for vector in range(VECTORS):
                        place = builder.gep(pointers[0], [I64((quad * VECTORS + vector) * LANES)])
                        tile.add(inputs, vector, emit_load(builder, place, types.float32))

            tile.run([(tile.copy, kind.step * LANES)], turn)

        for rows in emit_cases(builder, builder.extract_value(args[1], 0), range(1, UNIT.rows + 1)):
            tile_of(rows)

    return types.void(form, _Work), emit
