"""Choosing a product's tiles from a chip's table, and fitting them to adapters and quantised weights."""

from collections.abc import Sequence

from torch import Tensor

from pagedllm_kernels.contract import Linear, Quantisation
from pagedllm_kernels.gpu.tiles import Products, ProductTiles, chip_of, padded, tiles_in

_SHORT_ROWS = 16
# A thread's share of a tile of codes is then at least one word.
_LEAST_DEPTH = 32
# Unpacking and adapters need registers beside the sums. Further passes for adapters need more, and halve it.
_MOST_TYPED_COLUMNS = 128


def products_for(x: Tensor, part: Linear) -> Products:
    weight_size = part.weight.element_size() if part.quantisation is None else 1
    return chip_of(x.device).products[max(x.element_size(), weight_size)]


def tiles_for(x: Tensor, parts: Sequence[Linear], columns: int, invariant: bool, gated: bool) -> ProductTiles:
    """For one launch with so many `columns` in all. If it is `invariant`, they do not depend on the rows."""
    products, rows = products_for(x, parts[0]), x.shape[0]
    short, medium, large = products.short[gated], products.medium[gated], products.large[gated]
    kinds = [part.quantisation for part in parts if part.quantisation is not None]
    typed = kinds or any(part.adapters for part in parts)
    if typed:
        passes = any(len(part.adapters) > 1 or _rank([part]) > products.most_ranks for part in parts)
        large = large._replace(columns=min(large.columns, _MOST_TYPED_COLUMNS >> (gated + passes)))

    if invariant:
        tiles = medium
    elif products.packed is not None and rows <= products.packed.rows and len(kinds) == len(parts):
        depth = products.packed.depth * 4 // max(kind.bits for kind in kinds)
        tiles = products.packed._replace(depth=depth, deal=min(products.packed.deal, _amperes_deal(kinds[0])))
    elif rows <= short.rows:
        tiles = short
    else:
        programs = tiles_in(rows, large.rows) * tiles_in(columns, large.columns)
        tiles = large if rows > medium.rows and 4 * programs >= 3 * chip_of(x.device).processors else medium
    return _fitted(tiles, products, x, parts, gated) if typed else tiles


def _rank(parts: Sequence[Linear]) -> int:
    return max((len(adapter.down) for part in parts for adapter in part.adapters), default=0)


def _amperes_deal(kind: Quantisation) -> int:
    """Triton goes by the narrowest load that the weights come from, and doubles the deal if codes are unpacked."""
    return 8 if kind.codes == "uint4" or kind.scale_codes is not None else 4


def _fitted(tiles: ProductTiles, products: Products, x: Tensor, parts: Sequence[Linear], gated: bool) -> ProductTiles:
    adapters = [adapter for part in parts for adapter in part.adapters]
    short = tiles.rows <= _SHORT_ROWS
    light = _rank(parts) <= tiles.ranks and all(len(part.adapters) <= 1 for part in parts)
    if adapters:
        tiles = tiles._replace(ranks=min(padded(_rank(parts)), products.most_ranks))
        if short and products.tensor_cores:
            # Every program reads all of `down`, so it should have several times as many weights to read.
            tiles = tiles._replace(columns=max(tiles.columns, products.short[0].columns), warps=products.short[0].warps)
        if gated and not products.tensor_cores:
            tiles = tiles._replace(columns=products.short[gated].columns)
        if not (short and light):
            tiles = tiles._replace(precision=products.wide_precision)
    if products.typed_registers:
        tiles = tiles._replace(registers=products.typed_registers if short and light and not gated else 255)

    # The bytes for each step of depth: those that are loaded ahead, and those that are unpacked.
    weights = max(part.quantisation.bits / 8 if part.quantisation else part.weight.element_size() for part in parts)
    down = max((adapter.down.element_size() for adapter in adapters), default=0)
    loaded = tiles.rows * x.element_size() + (1 + gated) * (tiles.columns * weights + tiles.ranks * down)
    unpacked = 0 if tiles.deal or weights >= 2 else (1 + gated) * tiles.columns * x.element_size()
    while tiles.depth * (tiles.stages * loaded + unpacked) > products.room:
        if tiles.stages > 3:
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.depth > _LEAST_DEPTH:
            tiles = tiles._replace(depth=tiles.depth // 2)
        else:
            break
    shares = min(tiles.warps, tiles.depth // 16) if adapters and short and products.tensor_cores else 1
    return tiles._replace(shares=shares)
