"""The whole source of a form's kernel, and how its work is shared among programs.

Results are stored in *stages*, one for each shape of grid. If nothing passes between a token's tiles, each has a
program of its own, so that even one token keeps several processors busy. Otherwise one program walks them all.
"""

from collections import defaultdict
from typing import NamedTuple

from pagedllm_kernels.gpu.rowwise.form import Form, Heads
from pagedllm_kernels.gpu.rowwise.scopes import COLUMNS, ROWS, Axis, Scope, View, define, innermost, power_of_two
from pagedllm_kernels.gpu.rowwise.writer import Writer
from pagedllm_kernels.gpu.tiles import tiles_in

# A program takes several tokens if they have fewer lanes than this, and wider ones are cut to it where they can be.
USUAL_LANES = 1024
MOST_LANES = 4096  # more would spill
_LANES_PER_WARP, _MOST_WARPS = 256, 16
_MOST_SPLIT_LOADS = 2


class Source(NamedTuple):
    parameters: list[str]
    lines: list[str]
    tokens: int  # of a program
    tiles: int  # programs for those tokens
    warps: int
    scratch_width: int
    table: list[int]


def source_of(form: Form) -> Source:
    writer, tiles, lanes_per_warp, most_warps = _together(form, MOST_LANES), 1, _LANES_PER_WARP, _MOST_WARPS
    written = [*form.stores, *(form.heads[:2] if form.heads else ())]
    cut = sum(value.width for value in written) > 2 * USUAL_LANES and not writer.joins_tiles
    if cut and not (apart := _apart(form))[0].joins_tiles:
        writer, tiles = apart
    elif writer.split_loads > _MOST_SPLIT_LOADS:
        # Each has all its splits in flight at once. Half the threads may have twice the registers.
        writer = _together(form, max(USUAL_LANES, min(writer.widest, MOST_LANES) // 2))
        lanes_per_warp, most_warps = lanes_per_warp // 2, most_warps // 2
    tokens = max(1, USUAL_LANES // writer.widest)
    opening = [
        f"TOKENS: tl.constexpr = {tokens}",
        f"SCRATCH: tl.constexpr = {writer.scratch_width}",
        "token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]",
        "live = token < tokens",
        "origin = tl.full([1, 1, 1], 0, tl.int32)",
        "zero = tl.full([1, 1, 1], 0, tl.float32)",
    ]
    parameters = [
        *("tokens", "scratch", "table"),
        *(f"x{value.number}" for value in form.operands),
        *(f"splits{value.number}" for value in form.split),
        *(f"out{number}" for number in range(len(form.stores))),
        *form.settings(),
        *(("key_cell", "value_cell", "slots", "CACHED: tl.constexpr", "PAGE_SIZE: tl.constexpr") if form.heads else ()),
    ]
    lines, warps = opening + writer.root.lines + writer.root.last, tokens * writer.widest // lanes_per_warp
    return Source(parameters, lines, tokens, tiles, min(warps, most_warps), writer.scratch_width, writer.formulas.table)


def _together(form: Form, most_lanes: int) -> Writer:
    writer = Writer(form, most_lanes)
    for shape, numbers in _stages(writer, form).items():
        rows, columns = writer.grid(*shape)
        _store(writer, form, numbers, rows, columns)
        writer.close(rows, columns)
    if form.heads:
        rows = writer.axis(ROWS, form.heads.kv_heads, max(1, most_lanes // _head_lanes(form.heads)), writer.root)
        _store_heads(writer, form.heads, rows)
        writer.close(rows)
    return writer


def _apart(form: Form) -> tuple[Writer, int]:
    writer, tiles = Writer(form, MOST_LANES), 0
    root = writer.root

    def branch(count: int, length: int, width: int) -> tuple[Axis, str]:
        """Programs for so many rows, in tiles of this width. Returns a program's rows, and its first column."""
        nonlocal tiles
        height, across = min(power_of_two(count), max(1, USUAL_LANES // width)), tiles_in(length, width)
        tile, first = f"(tl.program_id(1) - {tiles})", tiles
        tiles += tiles_in(count, height) * across
        writer.begin(Scope(root, f"if (tl.program_id(1) >= {first}) & (tl.program_id(1) < {tiles}):"))
        rows = define(Axis(writer.name("lanes"), count, height, writer.root), ROWS, f"{tile} // {across} * {height}")
        return rows, f"{tile} % {across} * {width}"

    for (count, length), numbers in _stages(writer, form).items():
        width = min(power_of_two(length), USUAL_LANES if count == 1 else MOST_LANES)
        rows, start = branch(count, length, width)
        if width < length:
            columns = define(Axis(writer.name("lanes"), length, width, writer.root), COLUMNS, start)
        else:
            columns = writer.axis(COLUMNS, length, length, writer.root)
        _store(writer, form, numbers, rows, columns)
        writer.root.close()
    if form.heads:
        _store_heads(writer, form.heads, branch(form.heads.kv_heads, 1, _head_lanes(form.heads))[0])
        writer.root.close()
    writer.begin(root)
    return writer, tiles


def _stages(writer: Writer, form: Form) -> dict[tuple[int, int], list[int]]:
    """The numbers of the stores, by the rows and columns of their grid."""
    stages = defaultdict(list)
    for number, value in enumerate(form.stores):
        count = writer.rows_of(value)
        stages[count, value.width // count].append(number)
    return stages


def _store(writer: Writer, form: Form, numbers: list[int], rows: Axis, columns: Axis) -> None:
    for number in numbers:
        value = form.stores[number]
        line = writer.store(f"out{number} + token * {value.width}", value, rows, columns)
        innermost(writer.root, (rows, columns)).last.append(line)


def _head_lanes(heads: Heads) -> int:
    return power_of_two(max(heads.key.width, heads.value.width) // heads.kv_heads)


def _store_heads(writer: Writer, heads: Heads, rows: Axis) -> None:
    writer.widest = max(writer.widest, rows.tile * _head_lanes(heads))
    slot, parts = writer.name("slot"), []
    writer.root.lines.append(f"{slot} = tl.load(slots + token, mask=live, other=-1)")
    for cell, value in (("key_cell", heads.key), ("value_cell", heads.value)):
        length = value.width // heads.kv_heads
        columns = writer.axis(COLUMNS, length, length, rows.scope)
        parts.append(f"{cell}, {writer.compute(value, View.whole(rows, columns))}, {columns.name}, {length}")
    rows.scope.last.append(f"store_heads({', '.join(parts)}, {slot}, {rows.name}, {heads.kv_heads}, PAGE_SIZE, CACHED)")
