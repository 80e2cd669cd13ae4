"""A tile of any kind of weight, read where it lies. Quantised ones are unpacked in registers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.gpu.codes import numbers_of_bytes, numbers_of_halves, numbers_of_places
from pagedllm_kernels.gpu.fp8 import load_cached
from pagedllm_kernels.gpu.parts import choose, load_tile
from pagedllm_kernels.gpu.tiles import Chip

_DENSE, _TRANSPOSED = tl.constexpr("dense"), tl.constexpr("transposed")


class Scales(NamedTuple):
    """The rest of each part's `Quantisation`."""

    scales: tuple[Tensor, ...]
    group_columns: tuple[int, ...]
    zeros: tuple[Tensor, ...]
    tables: tuple[Tensor, ...]
    scale_tables: tuple[Tensor, ...]
    factors: tuple[Tensor, ...]
    offsets: tuple[Tensor, ...]
    GROUP: tl.constexpr
    GROUPS: tl.constexpr  # in a column
    RUN: tl.constexpr  # the largest power of two that divides a group
    NATIVE: tl.constexpr  # whether the chip has an instruction for these codes


class Weights(NamedTuple):
    """The weights of a launch's parts."""

    KIND: tl.constexpr  # "dense", "transposed", or a quantised weight's `codes`
    matrices: tuple[Tensor, ...]
    columns: tuple[int, ...]
    scales: Scales | tuple[()]


def kind_of(part: Linear) -> tuple[object, ...]:
    """Weights of one kind can share a launch."""
    if (kind := part.quantisation) is None:
        return part.weight.dtype, part.transposed
    return kind.codes, kind.group, kind.scales.dtype, kind.zeros is None, kind.scale_codes is None


def weights_of(parts: Sequence[Linear], columns: tuple[int, ...], chip: Chip) -> Weights:
    if (kind := parts[0].quantisation) is None:
        matrices = tuple(part.weight for part in parts)
        return Weights(_TRANSPOSED if parts[0].transposed else _DENSE, matrices, columns, ())
    kinds = [part.quantisation for part in parts if part.quantisation is not None]

    def each(items: Any) -> Any:
        return tuple(item for item in items if item is not None)

    coded = [kind.scale_codes for kind in kinds if kind.scale_codes is not None]
    scales = Scales(
        tuple(kind.scales for kind in kinds),
        tuple(kind.group_columns for kind in kinds),
        each(kind.zeros for kind in kinds),
        each(kind.table for kind in kinds),
        each(codes.table for codes in coded),
        each(codes.factors for codes in coded),
        each(codes.offset for codes in coded),
        tl.constexpr(kind.group),
        tl.constexpr(kind.depth // kind.group),
        tl.constexpr(math.gcd(kind.group, 1024)),
        tl.constexpr(chip.converts_fp8 if kind.codes == "fp8" else chip.permutes_bytes),
    )
    unit = torch.int32 if kind.codes == "table4" else torch.uint8
    return Weights(
        tl.constexpr(kind.codes), tuple(part.weight.data.view(-1).view(unit) for part in parts), columns, scales
    )


@triton.jit
def load_table(weights: tl.tuple, part: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The numbers of 4-bit codes, which are loaded once for all tiles."""
    table = tl.zeros([16], dtype)
    if weights.KIND == "table4":
        table = tl.load(choose(part, weights.scales.tables) + tl.arange(0, 16)).to(dtype)
    return table


@triton.jit
def load_weights(
    weights: tl.tuple,
    part: tl.tensor,
    table: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`[columns, DEPTH]`, and zero past the depth. A scale that serves a whole column is left for `scale_sums`."""
    matrix = choose(part, weights.matrices)
    if weights.KIND == "dense":
        tile = load_tile(matrix, columns, live, start, depth, DEPTH)
    elif weights.KIND == "transposed":
        steps = start + tl.arange(0, DEPTH)
        pointers = matrix + (steps.to(tl.int64)[:, None] * choose(part, weights.columns) + columns[None, :])
        tile = tl.trans(tl.load(pointers, mask=(steps < depth)[:, None] & live[None, :], other=0.0))
    else:
        tile = _unpacked(matrix, weights.scales, part, table, columns, live, start, weights.KIND, DEPTH, dtype)
    return tile


@triton.jit
def scale_sums(total: tl.tensor, weights: tl.tuple, part: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    if len(weights.scales) > 0 and weights.scales.GROUPS == 1:
        total *= _scales(weights.scales, part, columns, 0, live)[None, :]
    return total


@triton.jit
def _unpacked(
    matrix: tl.tensor,
    kind: tl.tuple,
    part: tl.tensor,
    table: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    CODES: tl.constexpr,
    DEPTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    COLUMNS: tl.constexpr = columns.shape[0]
    PACKED: tl.constexpr = 8 if CODES == "table4" else 2 if CODES == "uint4" else 1
    WIDTH: tl.constexpr = kind.GROUP * kind.GROUPS // PACKED
    # Columns past the edge repeat the first, which spares the loop most of its masks.
    columns = tl.where(live, columns, 0)[:, None]
    steps = tl.multiple_of(start // PACKED, DEPTH // PACKED) + tl.arange(0, DEPTH // PACKED)[None, :]
    pointers = matrix + (columns.to(tl.int64) * WIDTH + steps)
    inside = (steps < WIDTH) | (WIDTH * PACKED % DEPTH == 0)

    # A tile is made of runs, each within one group. With no fewer than four, a thread loads its own scale.
    RUN: tl.constexpr = min(kind.RUN, DEPTH // 4)
    RUNS: tl.constexpr = DEPTH // RUN
    groups = tl.multiple_of(start // RUN, RUNS) + tl.arange(0, RUNS)[None, :]
    if RUN != kind.GROUP:
        groups //= kind.GROUP // RUN
    grouped = (groups < kind.GROUPS) | (WIDTH * PACKED % DEPTH == 0)

    if CODES == "fp8":
        numbers = load_cached(pointers, inside, tl.float16, kind.NATIVE).reshape(COLUMNS, RUNS, RUN)
    else:
        codes = tl.load(pointers, mask=inside, other=0).reshape(COLUMNS, RUNS, RUN // PACKED)
        if CODES == "table4":
            numbers = numbers_of_places(codes, table, kind.NATIVE)
        elif CODES == "uint4":
            numbers = numbers_of_halves(codes, _zero_codes(kind, part, columns, groups, grouped, CODES), dtype)
        else:
            zeros = _zero_codes(kind, part, columns, groups, grouped, CODES)
            numbers = numbers_of_bytes(codes, zeros, CODES == "int8")
    if kind.GROUPS > 1:
        # Four bits are scaled in pairs, in the inputs' precision. The scales of bytes may be too small for fp16.
        precision: tl.constexpr = tl.float32 if PACKED == 1 else dtype
        numbers = numbers.to(precision) * _scales(kind, part, columns, groups, grouped).to(precision)[:, :, None]
    return numbers.to(dtype).reshape(COLUMNS, DEPTH)


@triton.jit
def _scales(kind: tl.tuple, part: tl.tensor, columns: tl.tensor, groups: tl.tensor, live: tl.tensor) -> tl.tensor:
    places = columns // choose(part, kind.group_columns) * kind.GROUPS + groups
    scales = tl.load(choose(part, kind.scales) + places, mask=live, other=0)
    if len(kind.factors) > 0:
        factors = tl.load(choose(part, kind.factors) + places // 256, mask=live, other=0.0)
        scales = tl.load(choose(part, kind.scale_tables) + scales.to(tl.int32)) * factors
        scales += tl.load(choose(part, kind.offsets))
    return scales.to(tl.float32)


@triton.jit
def _zero_codes(
    kind: tl.tuple, part: tl.tensor, columns: tl.tensor, groups: tl.tensor, live: tl.tensor, CODES: tl.constexpr
) -> tl.tensor:
    """The unsigned code that stands for zero in each run."""
    BITS: tl.constexpr = 4 if CODES == "uint4" else 8
    if len(kind.zeros) == 0:
        codes = tl.full([1, 1], 1 << BITS - 1, tl.int32)
    elif CODES == "int8":
        codes = (
            tl.load(choose(part, kind.zeros) + columns * kind.GROUPS + groups, mask=live, other=0).to(tl.int32) + 128
        )
    else:
        words = tl.load(choose(part, kind.zeros) + columns // (32 // BITS) * kind.GROUPS + groups, mask=live, other=0)
        codes = (words >> columns * BITS % 32) & (1 << BITS) - 1
    return codes[:, :, None]
