"""What a model has been given so far in a call, as the padded batch that stock would have cached."""

from array import array
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from pagedllm.engine.requests.spec import Source


@dataclass(frozen=True)
class History:
    """The arrays are `[batch, width]`."""

    ids: np.ndarray  # zero where there are embeddings, and where the call does not say what a cache holds
    mask: np.ndarray
    positions: np.ndarray
    sources: list[Source]  # one for each row that the call began with
    origins: list[int]  # which of those each row goes on from
    carried: int = 0  # so much of the width was in the user's cache
    embeddings: Tensor | None = None  # [batch, the first of the width, hidden]

    @property
    def width(self) -> int:
        return int(self.ids.shape[1])

    def tokens(self, row: int) -> "array[int]":
        return array("i", self.ids[row, self.mask[row]].astype(np.int32).tobytes())

    def source(self, row: int) -> Source:
        source = self.sources[self.origins[row]]
        columns = source.columns.at(self.positions[row, self.mask[row]])
        return source if columns is source.columns else replace(source, columns=columns)

    def extended(self, ids: np.ndarray, positions: np.ndarray | None = None) -> "History":
        """With more tokens, which are all unmasked. By default each row's positions count on from its last."""
        if positions is None:
            last = self.width - 1 - self.mask[:, ::-1].argmax(1)
            positions = self.positions[np.arange(len(ids)), last][:, None] + 1 + np.arange(ids.shape[1])
        mask = np.hstack((self.mask, np.ones(ids.shape, bool)))
        return replace(
            self, ids=np.hstack((self.ids, ids)), mask=mask, positions=np.hstack((self.positions, positions))
        )

    def cropped(self, width: int) -> "History":
        return replace(self, ids=self.ids[:, :width], mask=self.mask[:, :width], positions=self.positions[:, :width])

    def reordered(self, rows: list[int]) -> "History":
        # Beams are reordered only among those of one prompt, which have the same embeddings.
        origins = [self.origins[row] for row in rows]
        return replace(self, ids=self.ids[rows], mask=self.mask[rows], positions=self.positions[rows], origins=origins)


def counted_positions(mask: np.ndarray) -> np.ndarray:
    """The positions that each row's tokens would have alone."""
    return np.where(mask, mask.cumsum(1) - 1, 0)
