"""From the bytes of each kind of weight to fp32 vectors, as LLVM IR.

A vector has one 16-byte *slot* for each of several columns, and a slot holds a *quad*: four consecutive weights of its
column. Nearly every shuffle so stays within its slot, which is the cheap kind on every processor.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.cpu.pairs import emit_dot
from pagedllm_kernels.cpu.simd import FLOAT, I32, LANES, VECTOR, emit_fma, emit_from_fp8, emit_pick
from pagedllm_kernels.cpu.tiles import emit_pin
from pagedllm_kernels.cpu.units import UNIT

QUAD = 4
SLOTS = LANES // QUAD

BYTES, _SHORTS, _WORDS = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (8, 16, 32))


class Format(NamedTuple):
    name: str  # a dtype's, or `Quantisation.codes`
    bits: int
    unpack: Callable[[Any, Any, Any], Iterator[Any]]  # from a builder, a vector of bytes and the table, to its quads
    factor: float = 1.0  # its numbers come out multiplied by this
    multiply: Callable[[Any, Any, Any, Any], Any] = emit_fma

    @property
    def step(self) -> int:
        """The weights of a column that one turn of a tile's loop takes."""
        return max(16, 128 // self.bits)


def emit_join(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [emit_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return pieces[0]


def emit_within(builder: Any, a: Any, b: Any, places: Iterable[int]) -> Any:
    """In each slot, those `places` of that slot of `a` and then of `b`."""
    size, picked = a.type.count // SLOTS, list(places)
    lanes = (place // size * a.type.count + slot * size + place % size for slot in range(SLOTS) for place in picked)
    return emit_pick(builder, a, b, lanes)


def emit_table(builder: Any, address: Any) -> Any:
    """The 16 fp32 values at `address`, as this unit looks them up."""
    if UNIT.lookup == "memory":
        return address
    kind = ir.VectorType(FLOAT, 16) if UNIT.lookup == "vector" else ir.VectorType(ir.IntType(8), 64)
    table = builder.load(builder.bitcast(address, kind.as_pointer()), align=1)
    if UNIT.lookup == "vector":
        return table
    return [emit_pin(builder, emit_pick(builder, table, table, [*range(byte, 64, 4)] * SLOTS)) for byte in range(4)]


def _all(kind: Any, *values: float) -> Any:
    return ir.Constant(kind, list(values) * (kind.count // len(values)))


def _zip(builder: Any, a: Any, b: Any, half: int, wider: Any) -> Any:
    """In each slot, one half of `a` interleaved with that of `b`."""
    size = a.type.count // SLOTS
    places = (half * size // 2 + index // 2 + index % 2 * size for index in range(size))
    return builder.bitcast(emit_within(builder, a, b, places), wider)


def _float32(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    yield builder.bitcast(raw, VECTOR)


def _bfloat16(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    for half in range(2):
        yield _zip(builder, _all(_SHORTS, 0), builder.bitcast(raw, _SHORTS), half, VECTOR)


def _float16(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    shorts = builder.bitcast(raw, _SHORTS)
    for first in (0, QUAD):
        halves = emit_within(builder, shorts, shorts, range(first, first + QUAD))
        yield builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), VECTOR)


def _int8(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    """A byte at the top of a word needs no extension of its sign."""
    for first in range(0, 16, QUAD):
        places = [place for byte in range(first, first + QUAD) for place in (16, 16, 16, byte)]
        yield builder.sitofp(builder.bitcast(emit_within(builder, raw, _all(BYTES, 0), places), _WORDS), VECTOR)


def _uint8(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    return _int8(builder, builder.xor(raw, _all(BYTES, 0x80)), None)


def _fp8(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    words = builder.bitcast(raw, _WORDS)
    for first in (0, 2):
        quads = emit_pick(builder, words, words, (slot * 4 + first + quad for quad in (0, 1) for slot in range(SLOTS)))
        both = emit_from_fp8(builder, builder.bitcast(quads, ir.VectorType(ir.IntType(8), 2 * LANES)))
        for start in (0, LANES):
            yield emit_pick(builder, both, both, range(start, start + LANES))


def _uint4(builder: Any, raw: Any, _: Any) -> Iterator[Any]:
    signed = builder.xor(raw, _all(BYTES, 0x88))
    shifted = builder.bitcast(builder.shl(builder.bitcast(signed, _SHORTS), _all(_SHORTS, 4)), BYTES)
    low, high = (emit_pin(builder, builder.and_(each, _all(BYTES, 0xF0))) for each in (shifted, signed))
    for half in range(2):
        yield from _int8(builder, emit_pin(builder, _zip(builder, low, high, half, BYTES)), None)


def _table4(builder: Any, raw: Any, table: Any) -> Iterator[Any]:
    """With the table in a vector, LLVM makes one permutation of all these extractions."""
    words = builder.bitcast(raw, _WORDS)
    for quad in range(8):
        shifts = _all(_WORDS, *(quad % 2 * 16 + shift for shift in (4, 0, 12, 8)))
        spread = builder.lshr(emit_within(builder, words, words, [quad // 2] * QUAD), shifts)
        places, values = builder.and_(spread, _all(_WORDS, 15)), ir.Constant(VECTOR, ir.Undefined)
        for lane in map(I32, range(LANES)):
            place = builder.extract_element(places, lane)
            in_memory = UNIT.lookup == "memory"
            value = builder.load(builder.gep(table, [place])) if in_memory else builder.extract_element(table, place)
            values = builder.insert_element(values, value, lane)
        yield values


def _table4_from_bytes(builder: Any, raw: Any, planes: Any) -> Iterator[Any]:
    signature = ir.FunctionType(BYTES, [BYTES, BYTES])
    look_up = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx2.pshuf.b")
    shifted = builder.bitcast(builder.lshr(builder.bitcast(raw, _SHORTS), _all(_SHORTS, 4)), BYTES)
    for half in range(2):
        places = builder.and_(_zip(builder, shifted, raw, half, BYTES), _all(BYTES, 15))
        found = [builder.call(look_up, [plane, places]) for plane in planes]
        for quarter in range(2):
            low, high = (emit_pin(builder, _zip(builder, found[n], found[n + 1], quarter, _SHORTS)) for n in (0, 2))
            for eighth in range(2):
                yield _zip(builder, low, high, eighth, VECTOR)


FORMATS = (
    Format("float32", 32, _float32),
    Format("bfloat16", 16, _bfloat16),
    Format("float16", 16, _float16),
    Format("int8", 8, _int8, 2.0**24),
    Format("uint8", 8, _uint8, 2.0**24),
    Format("fp8", 8, _fp8, 2.0**-8),
    Format("uint4", 4, _uint4, 2.0**28),
    Format("table4", 4, _table4_from_bytes if UNIT.lookup == "bytes" else _table4),
    Format("pairs", 32, _float32, multiply=emit_dot),  # of bf16 weights, for a `PairUnit`. Each counts as one.
)
PAIRS = len(FORMATS) - 1


def form_of(part: Linear) -> int:
    """Its place in `FORMATS`."""
    name = str(part.weight.dtype).removeprefix("torch.") if part.quantisation is None else part.quantisation.codes
    return [each.name for each in FORMATS].index(name)
