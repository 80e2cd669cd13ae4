"""Tile sizes of attention and of matrix products, by chip and precision.

They come from the compiler's figures, not from timings: nothing spills, shared memory fits, and at head
sizes up to 128 at least two programs share a multiprocessor of an A100 or H100, so that one's loads cover
the other's start.
"""

import functools
from typing import NamedTuple

import torch
import triton


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    # Triton shares the stages between the page table and the pages that it points to. So it takes five to
    # keep a second tile of keys in flight, and three to prefetch at all.
    stages: int


# By bytes an element, then by padded head size. Exact fp32 cannot use tensor cores, so its tiles are small.
_NVIDIA = {
    2: {64: Tiles(64, 64, 4, 5), 128: Tiles(64, 32, 4, 5), 256: Tiles(32, 16, 4, 5), 512: Tiles(32, 16, 8, 5)},
    4: {64: Tiles(32, 32, 4, 3), 128: Tiles(16, 32, 4, 3), 256: Tiles(16, 16, 4, 3), 512: Tiles(16, 16, 8, 1)},
}
# Hopper has 227 KB of shared memory, where the table above has to fit in a consumer card's 99 KB.
_HOPPER = {
    2: {64: Tiles(64, 64, 4, 5), 128: Tiles(64, 64, 4, 5), 256: Tiles(64, 32, 8, 5), 512: Tiles(32, 16, 8, 5)},
    4: _NVIDIA[4],
}
# Triton uses no tensor cores before Ampere, so half precision too needs the small tiles. The widest heads need
# fewer rows still to fit in 64 KB, which is allowed where products are not on tensor cores.
_BEFORE_AMPERE = {2: _NVIDIA[4] | {512: Tiles(8, 16, 8, 1)}, 4: _NVIDIA[4] | {512: Tiles(4, 16, 4, 1)}}
# For long prompts, by bytes an element and padded head size. Twice the rows halve the keys read for each product,
# but only one such program fits on a multiprocessor, which would not do for decode.
_NVIDIA_TALL = {(2, 64): Tiles(128, 64, 8, 5), (2, 128): Tiles(128, 32, 8, 5)}
_HOPPER_TALL = {(2, 64): Tiles(128, 64, 8, 5), (2, 128): Tiles(128, 64, 8, 5)}
# 64 KB of shared memory.
_AMD = {
    2: {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(64, 32, 4, 2), 512: Tiles(16, 16, 4, 2)},
    4: {64: Tiles(32, 32, 4, 2), 128: Tiles(16, 32, 4, 2), 256: Tiles(16, 16, 4, 2), 512: Tiles(16, 16, 4, 1)},
}


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # Given no limit, NVIDIA's assembler may spill to stay under a low one of its own.
    registers: int | None = None
    ranks: int = 16  # of an adapter, at a time
    shares: int = 1  # of the depth, in the product with an adapter's `down`
    precision: str = "ieee"  # of the fp32 product with its `up`
    deal: int = 0  # see `dealing.py`


class Products(NamedTuple):
    """Each pair is for one weight, and for gate and up together."""

    short: tuple[ProductTiles, ProductTiles]  # for streaming weights past a few rows
    medium: tuple[ProductTiles, ProductTiles]
    large: tuple[ProductTiles, ProductTiles]
    few_rows: int  # past this many, a lone product is left to the vendor's library
    tensor_cores: bool = True
    # The rest is for adapters and quantised weights.
    packed: ProductTiles | None = None  # for streaming 4-bit codes past a few rows. Bytes take half the depth.
    room: int = 80 * 1024  # the bytes of a program's tiles, in all its stages
    most_ranks: int = 16
    wide_precision: str = "ieee"  # the quickest that is about as exact as fp32
    typed_registers: int | None = None  # for a short tile, so that three programs share a multiprocessor


# A short tile takes 16 KB of weights a stage, and leaves room for several programs on a multiprocessor.
_SHORT = ProductTiles(16, 64, 128, 4, 3, 128), ProductTiles(16, 32, 128, 4, 3, 128)
_PACKED = ProductTiles(16, 64, 128, 4, 5, deal=8)
_NVIDIA_PRODUCTS = Products(
    _SHORT,
    (ProductTiles(64, 64, 64, 4, 5, 255), ProductTiles(64, 32, 64, 4, 5, 255)),
    (ProductTiles(128, 128, 64, 8, 3), ProductTiles(128, 64, 64, 8, 3)),
    few_rows=64,
    packed=_PACKED,
    room=96 * 1024,
    most_ranks=32,
    wide_precision="tf32x3",
    typed_registers=168,
)
_HOPPER_PRODUCTS = _NVIDIA_PRODUCTS._replace(
    medium=(ProductTiles(64, 64, 128, 4, 3), ProductTiles(64, 64, 64, 4, 4)),
    large=(ProductTiles(128, 256, 64, 8, 4), ProductTiles(128, 128, 64, 8, 4)),
    packed=_PACKED._replace(deal=2),
    room=112 * 1024,
)
_AMD_PRODUCTS = Products(
    (ProductTiles(16, 64, 128, 4, 2), ProductTiles(16, 32, 128, 2, 2)),
    (ProductTiles(64, 64, 64, 4, 2), ProductTiles(64, 32, 64, 4, 2)),
    (ProductTiles(128, 128, 64, 8, 2), ProductTiles(128, 64, 64, 8, 2)),
    few_rows=64,
)
_SCALAR = ProductTiles(16, 64, 32, 4, 3), ProductTiles(16, 32, 32, 4, 3)
_FP32_PRODUCTS = Products(_SCALAR, _SCALAR, _SCALAR, few_rows=16, tensor_cores=False)
# The library does use these cards' tensor cores. Without them, even one tile of rows is bound by arithmetic.
_BEFORE_AMPERE_PRODUCTS = _FP32_PRODUCTS._replace(few_rows=0, packed=ProductTiles(4, 64, 64, 4, 2), typed_registers=255)


class Chip(NamedTuple):
    processors: int
    attention: dict[int, dict[int, Tiles]]
    tall_attention: dict[tuple[int, int], Tiles]
    products: dict[int, Products]  # by bytes an element
    converts_fp8: bool = False
    permutes_bytes: bool = False  # with PTX's `prmt`


def padded(dim: int) -> int:
    """The width of a tile that holds `dim`: a power of two, and no less than `tl.dot` needs."""
    return max(16, 1 << (dim - 1).bit_length())


def tiles_in(length: int, tile: int) -> int:
    # triton.cdiv takes microseconds on the host.
    return -(-length // tile)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        # Few processors, and the same products in any precision, so that small inputs in fp32 take every path.
        return Chip(8, _HOPPER, _HOPPER_TALL, {2: _HOPPER_PRODUCTS, 4: _HOPPER_PRODUCTS})
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return Chip(processors, _AMD, {}, {2: _AMD_PRODUCTS, 4: _FP32_PRODUCTS})
    products = {2: _BEFORE_AMPERE_PRODUCTS if target.arch < 80 else _NVIDIA_PRODUCTS, 4: _FP32_PRODUCTS}
    chip = Chip(processors, _NVIDIA, _NVIDIA_TALL, products, converts_fp8=target.arch >= 89, permutes_bytes=True)
    if target.arch < 80:
        return chip._replace(attention=_BEFORE_AMPERE, tall_attention={})
    if target.arch == 90:
        return chip._replace(attention=_HOPPER, tall_attention=_HOPPER_TALL, products=products | {2: _HOPPER_PRODUCTS})
    return chip
