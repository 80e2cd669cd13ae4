"""Products with a stack of experts, in two launches that never wait for the host.

A *pair* is a token and one of its choices. The first kernel sorts the pairs by expert, with those that name none
in one more group at the end. In the second, a tile of rows lies within a group. Its grid is large enough for any
routing, and programs that find no tile end at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import Experts
from pagedllm_kernels.gpu.tiles import ProductTiles, chip_of, padded, tiles_in

_SORTED_AT_ONCE = tl.constexpr(1024)
# Programs that run together cover this many tiles of rows, so that they find each other's operands in the cache.
_BAND = tl.constexpr(8)


def expert_linear(x: Tensor, choices: Tensor, part: Experts, invariant: bool = False) -> Tensor:
    """If it is `invariant`, it takes the same tiles for any number of tokens."""
    (count, columns, depth), (tokens, chosen) = part.shape, choices.shape
    pairs, groups = tokens * chosen, count + 1
    tiles = _tiles(x, part, pairs / count, invariant)
    # Only a group's last tile is part-filled, and no tile is empty.
    row_tiles = min(pairs, (pairs + groups * (tiles.rows - 1)) // tiles.rows)
    order, starts = (choices.new_empty(size, dtype=torch.int32) for size in (pairs, groups + 1))
    output = x.new_empty(tokens, chosen, columns)
    with torch.cuda.device_of(x):
        _sort_kernel[(groups,)](choices.contiguous(), order, starts, pairs, count, num_warps=8)
        _experts_kernel[(row_tiles * tiles_in(columns, tiles.columns),)](
            *(x.contiguous(), part.weight, part.bias, output, order, starts),
            *(chosen // x.shape[1], count, columns, depth),
            TRANSPOSED=part.transposed,
            GROUPS=padded(groups),
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=tiles.depth,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **({"maxnreg": tiles.registers} if tiles.registers else {}),
        )
    return output


def _tiles(x: Tensor, part: Experts, mean_rows: float, invariant: bool) -> ProductTiles:
    products = chip_of(x.device).products[max(x.element_size(), part.weight.element_size())]
    if invariant:
        return products.medium[0]
    # Each tile of rows reads all of its expert, so most experts should need only one.
    fitting = (tiles for tiles in (products.short[0], products.medium[0]) if mean_rows <= 0.75 * tiles.rows)
    return next(fitting, products.large[0])


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["choices"])
def _sort_kernel(choices: tl.tensor, order: tl.tensor, starts: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> None:
    """A program counts the pairs of earlier groups, and lists its own after them."""
    group = tl.program_id(0)
    earlier = tl.full([_SORTED_AT_ONCE], 0, tl.int32)
    for first in range(0, pairs, _SORTED_AT_ONCE):
        earlier += (_groups(choices, first + tl.arange(0, _SORTED_AT_ONCE), pairs, experts) < group).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + group, place)
    for first in range(0, pairs, _SORTED_AT_ONCE):
        numbers = first + tl.arange(0, _SORTED_AT_ONCE)
        own = (_groups(choices, numbers, pairs, experts) == group).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, numbers, mask=own > 0)
        place += tl.sum(own)
    tl.store(starts + group + 1, place, mask=group == experts)


@triton.jit
def _groups(choices: tl.tensor, numbers: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """The groups of these pairs. Past the last pair, it is a number above any group's."""
    chosen = tl.load(choices + numbers, mask=numbers < pairs, other=0)
    groups = tl.where((chosen >= 0) & (chosen < experts), chosen, experts).to(tl.int32)
    return tl.where(numbers < pairs, groups, experts + 1)


@triton.jit(do_not_specialize=["sharing"])
def _experts_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    sharing: tl.tensor,
    experts: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`sharing` pairs in a row have the same row of `x`."""
    column_tiles = tl.cdiv(column_count, COLUMNS)
    per_band = column_tiles * _BAND
    top, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.num_programs(0) // column_tiles - top, _BAND)
    tile = top + within % height

    groups = tl.arange(0, GROUPS)
    sizes = tl.load(starts + groups + 1, mask=groups <= experts, other=0)
    sizes -= tl.load(starts + groups, mask=groups <= experts, other=0)
    tile_counts = tl.cdiv(sizes, ROWS)
    passed = tl.cumsum(tile_counts, 0) <= tile
    group = tl.sum(passed.to(tl.int32))
    if group > experts:
        return
    places = tl.load(starts + group) + (tile - tl.sum(tl.where(passed, tile_counts, 0))) * ROWS + tl.arange(0, ROWS)
    live_rows = places < tl.load(starts + group + 1)
    pairs = tl.load(order + places, mask=live_rows, other=0)
    columns = within // height * COLUMNS + tl.arange(0, COLUMNS)
    live_columns = columns < column_count

    steps = tl.arange(0, DEPTH)
    inputs = x + ((pairs // sharing).to(tl.int64)[:, None] * depth + steps[None, :])
    weight += group.to(tl.int64) * column_count * depth
    step_stride, column_stride = (column_count, 1) if TRANSPOSED else (1, depth)
    offsets = steps[:, None] * step_stride + columns[None, :] * column_stride
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, tl.where(group < experts, depth, 0), DEPTH):
        live = steps < depth - start
        left = tl.load(inputs + start, mask=live_rows[:, None] & live[None, :], other=0.0)
        right = tl.load(weight + start * step_stride + offsets, mask=live[:, None] & live_columns[None, :], other=0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    if bias is not None:
        biased = columns < tl.where(group < experts, column_count, 0)
        total += tl.load(bias + group * column_count + columns, mask=biased, other=0.0).to(tl.float32)[None, :]
    targets = output + (pairs.to(tl.int64)[:, None] * column_count + columns[None, :])
    tl.store(targets, total, mask=live_rows[:, None] & live_columns[None, :])
