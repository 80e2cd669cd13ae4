"""Checksums of many tensors, in one launch that reads each once."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels.draws import GAP
from pagedllm_kernels.gpu.cells import follow
from pagedllm_kernels.reference.checksum import in_blocks

_BLOCK_WORDS = 2**15
_TILE, _GAP = tl.constexpr(4096), tl.constexpr(GAP)


def checksums(parts: Sequence[Tensor]) -> Tensor:
    return in_blocks(parts, _BLOCK_WORDS, 16, _add)


def _add(blocks: np.ndarray, sums: Tensor) -> None:
    with torch.cuda.device_of(sums):
        _checksum_kernel[(len(blocks),)](torch.from_numpy(blocks).to(sums.device), sums, num_warps=8)


@triton.jit
def _checksum_kernel(blocks: tl.tensor, sums: tl.tensor) -> None:
    block = blocks + tl.program_id(0) * 4
    # Both are even, and saying so lets a thread read two words at once.
    first, count = tl.load(block + 2) // 2 * 2, (tl.load(block + 3) - tl.load(block + 2)).to(tl.int32) // 2 * 2
    words, total = follow(block + 1, tl.int64) + first, tl.full([_TILE], 0, tl.int64)
    for start in range(0, count, _TILE):
        places = start + tl.arange(0, _TILE)
        word = tl.load(words + places, mask=places < count, other=0) + (first + places + 1) * _GAP
        product = word.to(tl.uint32).to(tl.int64) * (word >> 32).to(tl.uint32).to(tl.int64)
        total += tl.where(places < count, product, 0)
    tl.atomic_add(sums + tl.load(block), tl.sum(total))
