"""Products with the user's weights where they lie: several in a launch, or gate and up with their activation.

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
from pagedllm_kernels.gpu.adapters import alike, slots_of
from pagedllm_kernels.gpu.library import is_gelu, library_gated, library_project
from pagedllm_kernels.gpu.product_tiles import products_for, tiles_for
from pagedllm_kernels.gpu.products import gated_kernel, project_kernel
from pagedllm_kernels.gpu.tiles import ProductTiles, chip_of, tiles_in
from pagedllm_kernels.gpu.weights import kind_of, weights_of

_MOST_SPLITS = tl.constexpr(8)
# A shallower split would end before its pipeline of loads had filled.
_LEAST_SPLIT_DEPTH = 256
# Past this many rows, a launch for each weight costs less than the library gains.
_MANY_ROWS = 512
# Up to this many, arithmetic without tensor cores costs less than PyTorch's many passes to unpack a weight.
_ROWS_WORTH_UNPACKING = 128


def linear(x: Tensor, part: Linear, invariant: bool = False, adapters: Tensor | None = None) -> Tensor:
    (output,) = project(x.reshape(-1, x.shape[-1]).contiguous(), [part], invariant, split=False, adapters=adapters)
    return output.view(*x.shape[:-1], part.shape[0])


def project(
    x: Tensor, parts: Sequence[Linear], invariant: bool, split: bool = True, adapters: Tensor | None = None
) -> list[Tensor]:
    """`x`, contiguous `[rows, depth]`, through each of `parts`. `adapters` is as `Kernels.linear` takes it.

    Each result is `[splits, rows, columns]`, to be read with `load_sum`. Either all have one split and the dtype of
    `x`, or all are fp32. Each kind of weight takes a launch, and has its own number of splits.
    """
    products = products_for(x, parts[0])
    worth_launches = len(parts) == 1 or len(x) > _MANY_ROWS or not products.tensor_cores
    if not invariant and worth_launches and all(suits_library(x, part) for part in parts):
        return library_project(x, parts, invariant, split, adapters)
    split = split and not invariant and len(x) <= max(products.few_rows, products.short[0].rows)
    launches = _launches(parts)
    results: dict[int, Tensor] = {}
    for places in launches:
        together = [parts[place] for place in places]
        outputs = _project(x, together, invariant, split, adapters, in_fp32=split and len(launches) > 1)
        results.update(zip(places, outputs, strict=True))
    return [results[place] for place in range(len(parts))]


def gated(
    x: Tensor, gate: Linear, up: Linear, activation: str, invariant: bool, adapters: Tensor | None = None
) -> Tensor:
    """The `activation` of `gate`, "silu" or "gelu_tanh", times `up`, for contiguous `x`, `[rows, depth]`."""
    # With tensor cores they always stay together, which spares writing both out and reading them back.
    if not (invariant or products_for(x, gate).tensor_cores) and suits_library(x, gate) and suits_library(x, up):
        return library_gated(x, gate, up, activation, invariant, adapters)
    (rows, depth), columns, chip = x.shape, gate.shape[0], chip_of(x.device)
    tiles = tiles_for(x, (gate, up), columns, invariant, gated=True)
    output = x.new_empty(rows, columns)
    with torch.cuda.device_of(x):
        gated_kernel[(tiles_in(rows, tiles.rows) * tiles_in(columns, tiles.columns),)](
            x,
            *(weights_of([gate], (columns,), chip), gate.bias, slots_of([gate])),
            *(weights_of([up], (columns,), chip), up.bias, slots_of([up])),
            *(adapters if gate.adapters or up.adapters else None, output, rows, depth),
            GELU=is_gelu(activation),
            **_options(tiles, invariant),
        )
    return output


def suits_library(x: Tensor, part: Linear) -> bool:
    """Whether PyTorch should be faster on this part alone. It is never asked to convert a dense weight."""
    products, rows = products_for(x, part), len(x)
    if part.quantisation is not None:
        return not products.tensor_cores and rows > _ROWS_WORTH_UNPACKING
    if part.adapters and products.tensor_cores:
        return False
    return rows > products.few_rows and x.dtype == part.weight.dtype


def _launches(parts: Sequence[Linear]) -> list[list[int]]:
    """The places of the parts that go together."""
    launches: list[list[int]] = []
    for place, part in enumerate(parts):
        for places in launches:
            if kind_of(parts[places[0]]) == kind_of(part) and all(alike(parts[other], part) for other in places):
                places.append(place)
                break
        else:
            launches.append([place])
    return launches


def _project(
    x: Tensor, parts: list[Linear], invariant: bool, split: bool, adapters: Tensor | None, in_fp32: bool
) -> list[Tensor]:
    (rows, depth), chip = x.shape, chip_of(x.device)
    columns = [part.shape[0] for part in parts]
    tiles = tiles_for(x, parts, sum(columns), invariant, gated=False)
    programs = tiles_in(rows, tiles.rows) * sum(tiles_in(count, tiles.columns) for count in columns)
    splits = 1
    if split:
        room = 3 * chip.processors // programs
        splits = max(1, min(room, depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS.value))
    span = tiles_in(depth, splits * tiles.depth) * tiles.depth
    splits = tiles_in(depth, span)
    output = x.new_empty(splits * rows * sum(columns), dtype=torch.float32 if in_fp32 or splits > 1 else x.dtype)
    # With stand-ins of no columns, one part takes the same compiled kernel as three.
    spare = 3 - len(parts)
    filled = parts + parts[:1] * spare
    biases, slots = tuple(() if part.bias is None else (part.bias,) for part in filled), slots_of(filled)
    with torch.cuda.device_of(x):
        project_kernel[(programs, splits)](
            *(x, weights_of(filled, (*columns, *[0] * spare), chip), biases),
            *(slots, adapters if slots else None, output, rows, depth, span),
            **_options(tiles, invariant),
        )
    pieces = output.split_with_sizes([splits * rows * count for count in columns])
    return [piece.view(splits, rows, count) for piece, count in zip(pieces, columns, strict=True)]


def _options(tiles: ProductTiles, invariant: bool) -> dict[str, object]:
    return {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "RANKS": tiles.ranks,
        "SHARES": tiles.shares,
        "PRECISION": tiles.precision,
        "DEAL": tiles.deal,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        # Left free, the compiler might fuse a product and a sum in some of a tile's rows and not in others.
        "enable_fp_fusion": not invariant,
    } | ({"maxnreg": tiles.registers} if tiles.registers else {})


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In fp32, from a result of `project` whose splits are `stride` apart. `pointers` are into the first."""
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if pointers.dtype.element_ty == tl.float32:
        # Unrolled and masked, so that the loads are in flight together, and any count takes the same kernel.
        for split in tl.static_range(1, _MOST_SPLITS):
            total += tl.load(pointers + split * stride, mask=tl.where(mask, splits, 0) > split, other=0.0)
    return total
