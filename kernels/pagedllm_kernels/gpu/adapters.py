"""Low-rank adapters, inside the launch of the product that they adapt.

Each program works out `x @ down.T` for itself, over its own share of the depth. All that follows is linear, so the
splits of a product still add up. The first adapter's first ranks are *carried* along in the product's own loop, while
the weights stream in. Higher ranks and other adapters each take one more pass over `x`, which is in the cache by
then. A tile passes over an adapter only if one of its rows has that number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import Adapter, Linear
from pagedllm_kernels.gpu.parts import accumulate, add_bias, choose, load_tile


class Slot(NamedTuple):
    """The first adapter of each part of a launch, or the second, and so on. A part that has none has the rank zero."""

    downs: tuple[Tensor, ...]
    ups: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    gains: tuple[Tensor, ...]
    ranks: tuple[int, ...]
    numbers: tuple[int, ...]
    scales: tuple[float, ...]
    MOST_RANK: tl.constexpr


def slots_of(parts: Sequence[Linear]) -> tuple[Slot, ...]:
    """Any two of the parts must be `alike`."""
    slots = []
    for place, stand_in in enumerate(max(parts, key=lambda part: len(part.adapters)).adapters):
        adapters = [part.adapters[place] if place < len(part.adapters) else stand_in for part in parts]
        slot = Slot(
            tuple(adapter.down for adapter in adapters),
            tuple(adapter.up for adapter in adapters),
            tuple(adapter.bias for adapter in adapters if adapter.bias is not None),
            tuple(adapter.gains for adapter in adapters if adapter.gains is not None),
            tuple(len(part.adapters[place].down) if place < len(part.adapters) else 0 for part in parts),
            tuple(adapter.number for adapter in adapters),
            tuple(float(adapter.scale) for adapter in adapters),
            tl.constexpr(max(len(adapter.down) for adapter in adapters)),
        )
        slots.append(slot)
    return tuple(slots)


def alike(first: Linear, second: Linear) -> bool:
    """Whether their adapters can share slots."""
    return all(_types(one) == _types(other) for one, other in zip(first.adapters, second.adapters, strict=False))


def _types(adapter: Adapter) -> list[object]:
    return [None if each is None else each.dtype for each in (adapter.down, adapter.up, adapter.bias, adapter.gains)]


@triton.jit
def numbers_of(numbers: tl.tensor, rows: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    return tl.zeros_like(rows) if numbers is None else tl.load(numbers + rows, mask=live_rows, other=0)


@triton.jit
def carried_rank(slots: tl.tuple, part: tl.tensor, numbers: tl.tensor, live_rows: tl.tensor) -> tl.tensor:
    rank = 0
    if len(slots) > 0:
        _, rank = _users(slots[0], part, numbers, live_rows)
    return rank


@triton.jit
def new_low(ROWS: tl.constexpr, RANKS: tl.constexpr, SHARES: tl.constexpr) -> tl.tensor:
    """A short tile is too small to share out among warps, so each takes one of so many `SHARES` of the depth."""
    return tl.zeros([SHARES, ROWS, RANKS] if SHARES > 1 else [ROWS, RANKS], tl.float32)


@triton.jit
def carry(
    low: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tuple,
    part: tl.tensor,
    rank: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
) -> tl.tensor:
    """One step of `low`, which is `x @ down.T` for the first adapter's first ranks."""
    if len(slots) > 0:
        ranks = tl.arange(0, low.shape[-1])
        down = load_tile(choose(part, slots[0].downs), ranks, ranks < rank, start, depth, inputs.shape[1])
        low = _lowered(low, inputs, down)
    return low


@triton.jit
def adapt(
    total: tl.tensor,
    carried: tl.tensor,
    slots: tl.tuple,
    part: tl.tensor,
    numbers: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    live_columns: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`total`, the product over the depth from `first` to `last`, with each row's adapters."""
    tile = x, rows, live_rows, columns, live_columns, first, last, depth
    for place in tl.static_range(len(slots)):
        users, rank = _users(slots[place], part, numbers, live_rows)
        if place == 0 or rank > 0:  # without the branch, many adapters would spill registers
            total = _with(total, carried, slots[place], part, users, rank, tile, place == 0, DEPTH, PRECISION)
    return total


@triton.jit
def _with(
    total: tl.tensor,
    carried: tl.tensor,
    slot: tl.tuple,
    part: tl.tensor,
    users: tl.tensor,
    rank: tl.tensor,
    tile: tl.tuple,
    CARRIED: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`total` with one slot's adapter, in the rows of its `users`."""
    RANKS: tl.constexpr = carried.shape[-1]
    x, rows, live_rows, columns, live_columns, first, last, depth = tile
    down, up = choose(part, slot.downs), choose(part, slot.ups)
    update = tl.zeros_like(total)
    if CARRIED:
        update = _raised(update, carried, up, columns, live_columns, 0, rank, PRECISION)
    if not CARRIED or slot.MOST_RANK > RANKS:
        for lowest in range(RANKS if CARRIED else 0, rank, RANKS):
            low, ranks = tl.zeros_like(carried), lowest + tl.arange(0, RANKS)
            for start in range(first, last, DEPTH):
                inputs = load_tile(x, rows, live_rows, start, depth, DEPTH)
                low = _lowered(low, inputs, load_tile(down, ranks, ranks < rank, start, depth, DEPTH))
            update = _raised(update, low, up, columns, live_columns, lowest, rank, PRECISION)
    if len(slot.biases) > 0:
        biased = tl.where(live_columns, tl.where(first == 0, rank, 0), 0) > 0
        update = add_bias(update, choose(part, slot.biases), columns, biased)
    update = total + choose(part, slot.scales) * update
    if len(slot.gains) > 0:
        # A part without this adapter has another's, whose columns may be fewer.
        used = tl.where(live_columns, rank, 0) > 0
        update *= tl.load(choose(part, slot.gains) + columns, mask=used, other=0.0)[None, :]
    # Not a product with zero, which would give other rows the NaN of an adapter that has diverged.
    return tl.where(tl.where(users, rank, 0)[:, None] > 0, update, total)


@triton.jit
def _users(slot: tl.tuple, part: tl.tensor, numbers: tl.tensor, live_rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows that have this adapter's number. Also its rank, or zero if there are none."""
    users = live_rows & (numbers == choose(part, slot.numbers))
    return users, tl.max(users.to(tl.int32)) * choose(part, slot.ranks)


@triton.jit
def _lowered(low: tl.tensor, inputs: tl.tensor, down: tl.tensor) -> tl.tensor:
    if len(low.shape) == 3:
        SHARES: tl.constexpr = low.shape[0]
        SHARE: tl.constexpr = inputs.shape[1] // SHARES
        down = down.to(inputs.dtype).reshape(down.shape[0], SHARES, SHARE).permute(1, 2, 0)
        low = tl.dot(inputs.reshape(inputs.shape[0], SHARES, SHARE).permute(1, 0, 2), down, low, input_precision="ieee")
    else:
        low = accumulate(low, inputs, down)
    return low


@triton.jit
def _raised(
    update: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    columns: tl.tensor,
    live_columns: tl.tensor,
    lowest: tl.tensor,
    rank: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    if len(low.shape) == 3:
        low = tl.sum(low, 0)
    # In fp32, since a young adapter's `up` is too small for fp16.
    ups = load_tile(up, columns, live_columns, lowest, rank, low.shape[1]).to(tl.float32)
    return tl.dot(low, tl.trans(ups), update, input_precision=PRECISION)
