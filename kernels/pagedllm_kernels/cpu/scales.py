"""The scales and zero points of a tile of quantised weights, as fp32 vectors with a lane for each column."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pagedllm_kernels.contract import DTYPES, Quantisation
from pagedllm_kernels.cpu.launches import Argument
from pagedllm_kernels.cpu.operands import Place
from pagedllm_kernels.cpu.simd import FLOAT, I32, I64, LANES, VECTOR, emit_splat, emit_store
from pagedllm_kernels.cpu.tiles import emit_prefetch
from pagedllm_kernels.cpu.unpacking import FORMATS

_GROUP, _TABLE, _GROUPS, _GROUP_COLUMNS, _SCALES, _ZEROS, _CODE_TABLE, _FACTORS, _OFFSET = range(9)
_CODED = len(DTYPES)
_PREFETCH_BYTES = 64
_I8, _I16 = ir.IntType(8), ir.IntType(16)
_WORDS = ir.VectorType(I32, LANES)


def scale_kind(kind: Quantisation) -> int:
    return DTYPES.index(kind.scales.dtype) if kind.scale_codes is None else _CODED


def scale_arguments(kind: Quantisation, place: Place) -> tuple[Argument, ...]:
    table, zeros = (0 if tensor is None else place(tensor) for tensor in (kind.table, kind.zeros))
    sizes = kind.depth // kind.group, kind.group_columns
    return kind.group, table, *sizes, place(kind.scales), zeros, *map(place, kind.scale_codes or ())


def _gather(builder: Any, address: Any, element: Any, places: list[Any]) -> Any:
    start, found = builder.inttoptr(address, element.as_pointer()), ir.Constant(ir.VectorType(element, LANES), None)
    for lane, place in enumerate(places):
        found = builder.insert_element(found, builder.load(builder.gep(start, [place])), I32(lane))
    return found


def _emit_scales(builder: Any, fields: list[Any], scale_form: int, places: list[Any]) -> Any:
    if scale_form == _CODED:
        start = builder.inttoptr(fields[_SCALES], _I8.as_pointer())
        codes = [builder.zext(builder.load(builder.gep(start, [place])), I64) for place in places]
        factors = _gather(builder, fields[_FACTORS], FLOAT, [builder.lshr(place, I64(8)) for place in places])
        offset = emit_splat(builder, builder.load(builder.inttoptr(fields[_OFFSET], FLOAT.as_pointer())))
        return builder.fadd(builder.fmul(_gather(builder, fields[_CODE_TABLE], FLOAT, codes), factors), offset)
    if (name := str(DTYPES[scale_form])) == "torch.float32":
        return _gather(builder, fields[_SCALES], FLOAT, places)
    shorts = _gather(builder, fields[_SCALES], _I16, places)
    if name == "torch.float16":
        return builder.fpext(builder.bitcast(shorts, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    return builder.bitcast(builder.shl(builder.zext(shorts, _WORDS), emit_splat(builder, I32(16))), VECTOR)


def _emit_packed_zeros(builder: Any, fields: list[Any], bits: int, columns: list[Any], group: Any) -> Any:
    each, shifts = I64(32 // bits), ir.Constant(_WORDS, None)
    places = [builder.add(builder.mul(builder.udiv(column, each), fields[_GROUPS]), group) for column in columns]
    for lane, column in enumerate(columns):
        shift = builder.trunc(builder.mul(builder.urem(column, each), I64(bits)), I32)
        shifts = builder.insert_element(shifts, shift, I32(lane))
    codes = builder.lshr(_gather(builder, fields[_ZEROS], I32, places), shifts)
    codes = builder.and_(codes, emit_splat(builder, I32(2**bits - 1)))
    return builder.sub(codes, emit_splat(builder, I32(2 ** (bits - 1))))


@intrinsic(prefer_literal=True)
def unpack_scales(
    _: Any,
    form: Any,
    scale_form: Any,
    has_zeros: Any,
    arguments: Any,
    column: Any,
    run: Any,
    groups: Any,
    scales: Any,
    zeros: Any,
) -> Any:
    """Fill `scales` and `zeros` for `unpacking_tile`, for a range of `groups` and columns that are `run` apart.

    The first three are constants, and `arguments` points to those of `scale_arguments`.
    """
    kind = FORMATS[form.literal_value]

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        arguments, column, run, groups, scales, zeros = args[3:]
        count = _OFFSET + 1 if scale_form.literal_value == _CODED else _ZEROS + 1
        fields = [builder.load(builder.gep(arguments, [I64(index)])) for index in range(count)]
        first, end = builder.extract_value(groups, 0), builder.extract_value(groups, 1)
        columns = [builder.add(column, builder.mul(run, I64(lane))) for lane in range(LANES)]
        before = builder.block
        with builder.if_then(builder.icmp_signed(">", fields[_GROUP_COLUMNS], I64(1))):  # divisions are slow
            divided, dividing = [builder.udiv(each, fields[_GROUP_COLUMNS]) for each in columns], builder.block
        rows = [builder.phi(I64) for _ in columns]
        for row, plain, shared in zip(rows, columns, divided, strict=True):
            row.add_incoming(plain, before)
            row.add_incoming(shared, dividing)
        starts = [builder.mul(row, fields[_GROUPS]) for row in rows]
        size = 1 if scale_form.literal_value == _CODED else DTYPES[scale_form.literal_value].itemsize
        for start in starts:
            place = builder.add(builder.mul(builder.add(start, end), I64(size)), I64(_PREFETCH_BYTES))
            emit_prefetch(builder, builder.inttoptr(builder.add(fields[_SCALES], place), _I8.as_pointer()))

        with cgutils.for_range(builder, builder.sub(end, first)) as loop:
            group, target = builder.add(first, loop.index), builder.mul(loop.index, I64(LANES))
            places = [builder.add(start, group) for start in starts]
            found = _emit_scales(builder, fields, scale_form.literal_value, places)
            found = builder.fmul(found, emit_splat(builder, FLOAT(1 / kind.factor)))
            emit_store(builder, builder.gep(scales, [target]), found)
            if has_zeros.literal_value:
                if kind.name == "int8":
                    found = builder.sext(_gather(builder, fields[_ZEROS], _I8, places), _WORDS)
                else:
                    found = _emit_packed_zeros(builder, fields, kind.bits, columns, group)
                found = builder.fmul(builder.sitofp(found, VECTOR), emit_splat(builder, FLOAT(kind.factor)))
                emit_store(builder, builder.gep(zeros, [target]), found)

    number = types.int64
    return types.void(
        form, scale_form, has_zeros, arguments, number, number, types.UniTuple(number, 2), scales, zeros
    ), emit
