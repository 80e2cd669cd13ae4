"""Tile sizes of the attention kernel, by chip, precision and head size.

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
# Triton uses no tensor cores before Ampere, so half precision too needs the small tiles.
_BEFORE_AMPERE = {2: _NVIDIA[4], 4: _NVIDIA[4]}
# 64 KB of shared memory.
_AMD = {
    2: {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(64, 32, 4, 2), 512: Tiles(16, 16, 4, 2)},
    4: {64: Tiles(32, 32, 4, 2), 128: Tiles(16, 32, 4, 2), 256: Tiles(16, 16, 4, 2), 512: Tiles(16, 16, 4, 1)},
}


def padded(dim: int) -> int:
    """The width of a tile that holds `dim`: a power of two, and no less than `tl.dot` needs."""
    return max(16, 1 << (dim - 1).bit_length())


def tiles_for(device: torch.device, element_size: int, width: int) -> Tiles:
    """The tiles for heads padded to `width`. `device` must be the current one."""
    return _table_for(device)[element_size][max(64, width)]


@functools.cache
def _table_for(device: torch.device) -> dict[int, dict[int, Tiles]]:
    if triton.knobs.runtime.interpret:
        return _HOPPER
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return _AMD
    if target.arch < 80:
        return _BEFORE_AMPERE
    return _HOPPER if target.arch == 90 else _NVIDIA
