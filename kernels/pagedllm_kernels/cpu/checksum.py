"""Checksums of many tensors, at the speed of reading them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pagedllm_kernels.cpu.launches import Op, launch
from pagedllm_kernels.cpu.simd import pointer
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.draws import GAP
from pagedllm_kernels.reference.checksum import in_blocks

_BLOCK_WORDS = 2**16
_GAP, _LOW, _HALF = np.uint64(GAP % 2**64), np.uint64(0xFFFFFFFF), np.uint64(32)


def checksums(parts: Sequence[Tensor]) -> Tensor:
    return in_blocks(parts, _BLOCK_WORDS, 8, _add)


def _add(blocks: np.ndarray, sums: Tensor) -> None:
    found = np.empty(len(blocks), np.int64)
    launch(Op(_kernel(), (blocks.ctypes.data, len(blocks), found.ctypes.data)))
    np.add.at(sums.numpy(), blocks[:, 0], found)


@functools.cache
def _kernel() -> Any:
    def checksum(args: Any) -> None:
        blocks, found = pointer(args[1], np.int64(0)), pointer(args[3], np.uint64(0))
        block = claim(args)
        while block < args[2]:
            first = blocks[4 * block + 2]
            words = pointer(blocks[4 * block + 1] + 8 * first, np.uint64(0))
            total, key = np.uint64(0), np.uint64(first) * _GAP
            for index in range(blocks[4 * block + 3] - first):
                key += _GAP
                word = words[index] + key
                total += (word & _LOW) * (word >> _HALF)
            found[block] = total
            block = claim(args)

    return compile_kernel(checksum)
