"""Products with the user's weights where they lie: up to three in a launch, or gate and up with their activation.

A narrow output has too few tiles to draw a card's bandwidth, so its depth is *split* among programs. Each
writes its own sum in fp32, and the kernel that reads them next adds them in order. That takes no atomics
and no launch of its own.

Where Triton has no tensor cores, as on a T4 or in fp32, arithmetic bounds a product long before memory does.
There the library takes each weight in a launch of its own.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.gpu.library import is_gelu, library_gated, library_project
from pagedllm_kernels.gpu.tiles import Products, ProductTiles, chip_of, tiles_in

__all__ = ["gated", "library_gated", "library_project", "linear", "load_sum", "project"]

_MOST_SPLITS = tl.constexpr(8)
# A shallower split would end before its pipeline of loads had filled.
_LEAST_SPLIT_DEPTH = 256
# Past this many rows, a launch for each weight costs less than the library gains.
_MANY_ROWS = 512
# Programs that run together cover this many tiles of rows, so that they find each other's operands in the cache.
_BAND = tl.constexpr(8)


def linear(x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
    (output,) = project(x.reshape(-1, x.shape[-1]).contiguous(), [part], invariant, split=False, adapters=adapters)
    return output.view(*x.shape[:-1], part.shape[0])


def suits_library(x: Tensor, part: Linear) -> bool:
    """Whether cuBLAS should be faster, and can do without a converted copy of the weight."""
    return x.shape[0] > products_for(x, part).few_rows and x.dtype == part.weight.dtype


def _needs_library(x: Tensor, parts: Sequence[Linear], invariant: bool) -> bool:
    """Whether cuBLAS is so much faster that it is worth a launch for each weight."""
    if any(part.adapters or part.transposed for part in parts):
        if invariant:
            raise NotImplementedError("The Triton products do not yet take adapters or transposed weights.")
        return True
    return not (invariant or products_for(x, parts[0]).tensor_cores) and all(suits_library(x, part) for part in parts)


def products_for(x: Tensor, part: Linear) -> Products:
    return chip_of(x.device).products[max(x.element_size(), part.weight.element_size())]


def project(
    x: Tensor, parts: Sequence[Linear], invariant: bool, split: bool = True, adapters: Tensor | None = None
) -> list[Tensor]:
    """`x`, contiguous `[rows, depth]`, through each of `parts`.

    Each result is `[splits, rows, columns]`, to be read with `load_sum`. With one split it has the dtype of `x`.
    """
    apart = not invariant and (len(parts) == 1 or len(x) > _MANY_ROWS) and all(suits_library(x, part) for part in parts)
    if apart or _needs_library(x, parts, invariant):
        return library_project(x, parts, invariant, split, adapters)
    if len(parts) > 3:
        return project(x, parts[:3], invariant, split, adapters) + project(x, parts[3:], invariant, split, adapters)
    rows, depth = x.shape
    columns = [part.weight.shape[0] for part in parts]
    tiles = _tiles(x, parts[0], sum(columns), invariant, gated=False)
    programs = tiles_in(rows, tiles.rows) * sum(tiles_in(count, tiles.columns) for count in columns)
    splits = 1
    if split and not invariant and rows <= products_for(x, parts[0]).few_rows:
        room = 3 * chip_of(x.device).processors // programs
        splits = max(1, min(room, depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS.value))
    span = tiles_in(depth, splits * tiles.depth) * tiles.depth
    splits = tiles_in(depth, span)
    output = x.new_empty(splits * rows * sum(columns), dtype=x.dtype if splits == 1 else torch.float32)
    # With stand-ins of no columns, one part takes the same compiled kernel as three.
    spare = 3 - len(parts)
    weights, biases = zip(*(part[:2] for part in [*parts, *[parts[0]] * spare]), strict=True)
    with torch.cuda.device_of(x):
        _project_kernel[(programs, splits)](
            x, *weights, *biases, output, *columns, *[0] * spare, rows, depth, span, **_options(tiles, invariant)
        )
    pieces = output.split_with_sizes([splits * rows * count for count in columns])
    return [piece.view(splits, rows, count) for piece, count in zip(pieces, columns, strict=True)]


def gated(
    x: Tensor, gate: Linear, up: Linear, activation: str, invariant: bool, adapters: Tensor | None = None
) -> Tensor:
    """The `activation` of `gate`, "silu" or "gelu_tanh", times `up`, for contiguous `x`, `[rows, depth]`."""
    if _needs_library(x, (gate, up), invariant):
        return library_gated(x, gate, up, activation, invariant, adapters)
    gelu = is_gelu(activation)
    (rows, depth), columns = x.shape, gate.weight.shape[0]
    tiles = _tiles(x, gate, columns, invariant, gated=True)
    output = x.new_empty(rows, columns)
    with torch.cuda.device_of(x):
        _gated_kernel[(tiles_in(rows, tiles.rows) * tiles_in(columns, tiles.columns),)](
            x, *gate[:2], *up[:2], output, columns, rows, depth, GELU=gelu, **_options(tiles, invariant)
        )
    return output


def _tiles(x: Tensor, part: Linear, columns: int, invariant: bool, gated: bool) -> ProductTiles:
    products, rows = products_for(x, part), x.shape[0]
    short, medium, large = products.short[gated], products.medium[gated], products.large[gated]
    if invariant:
        return medium
    if rows <= short.rows:
        return short
    programs = tiles_in(rows, large.rows) * tiles_in(columns, large.columns)
    return large if rows > medium.rows and 4 * programs >= 3 * chip_of(x.device).processors else medium


def _options(tiles: ProductTiles, invariant: bool) -> dict[str, int]:
    return {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        # Left free, the compiler might fuse a product and a sum in some of a tile's rows and not in others.
        "enable_fp_fusion": not invariant,
    } | ({"maxnreg": tiles.registers} if tiles.registers else {})


@triton.jit(do_not_specialize=["row_count"])
def _project_kernel(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_bias: tl.tensor,
    second_bias: tl.tensor,
    third_bias: tl.tensor,
    output: tl.tensor,
    first_columns: tl.tensor,
    second_columns: tl.tensor,
    third_columns: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, tile = _place(row_count, ROWS)
    second_tile = tl.cdiv(first_columns, COLUMNS)
    third_tile = second_tile + tl.cdiv(second_columns, COLUMNS)
    part = (tile >= second_tile).to(tl.int32) + (tile >= third_tile).to(tl.int32)
    weight = _choose(part, first, second, third)
    column_count = _choose(part, first_columns, second_columns, third_columns)
    columns = (tile - _choose(part, 0, second_tile, third_tile)) * COLUMNS + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < row_count, columns < column_count

    split = tl.program_id(1)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(split * span, tl.minimum(split * span + span, depth), DEPTH):
        inputs = _load_tile(x, rows, live_rows, start, depth, DEPTH)
        total = _accumulate(total, inputs, _load_tile(weight, columns, live_columns, start, depth, DEPTH))

    biased = tl.where(split == 0, column_count, 0)
    total = _add_bias(total, first_bias, columns, columns < tl.where(part == 0, biased, 0))
    total = _add_bias(total, second_bias, columns, columns < tl.where(part == 1, biased, 0))
    total = _add_bias(total, third_bias, columns, columns < tl.where(part == 2, biased, 0))
    earlier_columns = _choose(part, 0, first_columns, first_columns + second_columns)
    output += earlier_columns.to(tl.int64) * row_count * tl.num_programs(1)
    offsets = (split * row_count + rows).to(tl.int64)[:, None] * column_count + columns[None, :]
    tl.store(output + offsets, total, mask=live_rows[:, None] & live_columns[None, :])


@triton.jit(do_not_specialize=["row_count"])
def _gated_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    gate_bias: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    output: tl.tensor,
    column_count: tl.tensor,
    row_count: tl.tensor,
    depth: tl.tensor,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, tile = _place(row_count, ROWS)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < row_count, columns < column_count

    gates = tl.full([ROWS, COLUMNS], 0, tl.float32)
    ups = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, depth, DEPTH):
        inputs = _load_tile(x, rows, live_rows, start, depth, DEPTH)
        gate_tile = _load_tile(gate, columns, live_columns, start, depth, DEPTH)
        up_tile = _load_tile(up, columns, live_columns, start, depth, DEPTH)
        gates, ups = _accumulate(gates, inputs, gate_tile), _accumulate(ups, inputs, up_tile)
    gates, ups = _add_bias(gates, gate_bias, columns, live_columns), _add_bias(ups, up_bias, columns, live_columns)

    # Both activations are their input times a sigmoid, since (1 + tanh(z)) / 2 is the sigmoid of 2z.
    logits = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates) if GELU else gates
    result = gates / (1 + tl.exp(tl.minimum(-logits, 80.0))) * ups
    offsets = rows.to(tl.int64)[:, None] * column_count + columns[None, :]
    tl.store(output + offsets, result, mask=live_rows[:, None] & live_columns[None, :])


@triton.jit
def _place(row_count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and the number of its tile of columns."""
    row_tiles = tl.cdiv(row_count, ROWS)
    per_band = tl.num_programs(0) // row_tiles * _BAND
    top, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(row_tiles - top, _BAND)
    return (top + within % height) * ROWS + tl.arange(0, ROWS), within // height


@triton.jit
def _choose(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(part == 0, first, tl.where(part == 1, second, third))


@triton.jit
def _load_tile(
    matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    steps = tl.arange(0, DEPTH)[None, :]
    pointers = matrix + (rows.to(tl.int64)[:, None] * depth + steps)
    return tl.load(pointers + start, mask=live[:, None] & (steps < depth - start), other=0.0)


@triton.jit
def _accumulate(total: tl.tensor, inputs: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")


@triton.jit
def _add_bias(total: tl.tensor, bias: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + columns, mask=live, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In fp32, from a result of `project` whose splits are `stride` apart. `pointers` are into the first."""
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if pointers.dtype.element_ty == tl.float32:
        # Unrolled and masked, so that the loads are in flight together, and any count takes the same kernel.
        for split in tl.static_range(1, _MOST_SPLITS):
            total += tl.load(pointers + split * stride, mask=tl.where(mask, splits, 0) > split, other=0.0)
    return total
