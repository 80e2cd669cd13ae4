"""What a model has been given so far in a call, as the padded batch that stock would have cached."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class History:
    """The arrays are `[batch, columns]`."""

    ids: np.ndarray  # zero where there are embeddings
    mask: np.ndarray
    positions: np.ndarray
    embeddings: Tensor | None = None  # [batch, the first columns, width]

    @property
    def columns(self) -> int:
        return int(self.ids.shape[1])

    def extended(self, ids: np.ndarray, mask: np.ndarray, positions: np.ndarray) -> "History":
        """`mask` covers all columns, as stock's does."""
        return History(np.hstack((self.ids, ids)), mask, np.hstack((self.positions, positions)), self.embeddings)

    def cropped(self, columns: int) -> "History":
        return History(self.ids[:, :columns], self.mask[:, :columns], self.positions[:, :columns], self.embeddings)

    def reordered(self, rows: list[int]) -> "History":
        # Beams are reordered only among those of one prompt, which have the same embeddings.
        return replace(self, ids=self.ids[rows], mask=self.mask[rows], positions=self.positions[rows])


def counted_positions(mask: np.ndarray) -> np.ndarray:
    """The positions that each row's tokens would have alone."""
    return np.where(mask, mask.cumsum(1) - 1, 0)
