"""A checksum of every byte of a tensor."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.draws import GAP

_AT_ONCE = 2**23  # bytes


def checksums(parts: Sequence[Tensor]) -> Tensor:
    sums = parts[0].new_zeros(len(parts), dtype=torch.int64)
    for total, part in zip(sums, parts, strict=True):
        for start in range(0, len(part), _AT_ONCE):
            piece = part[start : start + _AT_ONCE]
            words = torch.cat((piece, piece.new_zeros(-len(piece) % 8))).view(torch.int64)
            words += torch.arange(start // 8 + 1, start // 8 + 1 + len(words), device=part.device) * GAP
            total += ((words & 0xFFFFFFFF) * ((words >> 32) & 0xFFFFFFFF)).sum()
    return sums


def in_blocks(parts: Sequence[Tensor], words: int, alignment: int, add: Callable[[np.ndarray, Tensor], None]) -> Tensor:
    """For a kernel that takes aligned blocks of so many `words` at most. The other parts are summed here.

    `add` is given the sums, and a row for each block: its part, that part's address, and its first word and its end.
    """
    sums = parts[0].new_zeros(len(parts), dtype=torch.int64)
    addresses, sizes = np.array([(part.data_ptr(), len(part)) for part in parts]).T
    aligned = (addresses | sizes) % alignment == 0
    for index in np.flatnonzero(~aligned).tolist():
        sums[index] = checksums([parts[index]])[0]
    counts = -(-sizes // (8 * words)) * aligned
    if len(owners := np.repeat(np.arange(len(parts)), counts)):
        firsts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * words
        add(np.stack((owners, addresses[owners], firsts, np.minimum(firsts + words, sizes[owners] // 8)), 1), sums)
    return sums
