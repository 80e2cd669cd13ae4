"""Reading, off the masks that stock has made, which tokens of a prompt see later ones."""

from typing import Any

import torch
from torch import Tensor

from pagedllm.columns import Span

_FULL, _WINDOWED = "full_attention", "sliding_attention"


def spans_of(masks: Any, row: int, kept: Tensor, start: int, window: int | None) -> list[Span] | None:
    """For the `kept` tokens of a row, after `start` earlier ones. `None` if spans cannot express the masks."""
    by_kind = masks if isinstance(masks, dict) else dict.fromkeys((_FULL, _WINDOWED) if window else (_FULL,), masks)
    blocks: dict[str, set[tuple[int, int]]] = {}
    for kind, mask in by_kind.items():
        if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
            continue
        if not isinstance(mask, Tensor) or mask.shape[1:3] != (1, len(kept)):
            return None
        own = mask[row % len(mask), 0, :, -len(kept) :].cpu()
        sees = (own if own.dtype == torch.bool else own == 0)[kept][:, kept]
        if kind not in (_FULL, _WINDOWED) and not sees.triu(1).any():
            continue
        if kind not in (_FULL, _WINDOWED) or (found := _blocks(sees, window if kind == _WINDOWED else None)) is None:
            return None
        blocks[kind] = found
    full, windowed = blocks.get(_FULL, set()), blocks.get(_WINDOWED, set())
    if full and windowed and full != windowed:
        return None
    return [Span(start + first, start + end, bool(full), bool(windowed)) for first, end in sorted(full | windowed)]


def _blocks(sees: Tensor, window: int | None) -> set[tuple[int, int]] | None:
    places = torch.arange(len(sees))
    ends = len(sees) - sees.flip(1).byte().argmax(1)
    expected = places < ends[:, None]
    if window:
        expected &= places > (places - window)[:, None]
    values, counts = ends.unique_consecutive(return_counts=True)
    # The tokens that see up to one end must be just those before it, and after the end before.
    if not (torch.equal(sees, expected) and torch.equal(counts.cumsum(0), values)):
        return None
    return {(end - count, end) for end, count in zip(values.tolist(), counts.tolist(), strict=True) if count > 1}
