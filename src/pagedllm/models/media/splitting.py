"""Dealing a batch's images out to its rows. Processors lay them out in several ways, and none says which is whose.

Images lie in the order of their placeholder tokens. So a wrong deal leaves some row short, which the model notices.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_OTHER_MEDIA = ("video", "audio", "input_features", "input_values")

Inputs = dict[str, Any]


def ways(inputs: Mapping[str, Any], placeholder: int | None) -> Iterator[list[Inputs]]:
    """Each deal that may be right, as the inputs of each row."""
    ids: Tensor = inputs["input_ids"]
    by_token = {name for name, value in inputs.items() if _is_by_token(name, value)}
    images: dict[str, Any] = {
        name: x for name, x in inputs.items() if name not in by_token and isinstance(x, Tensor | list | tuple | dict)
    }
    rest = {name: value for name, value in inputs.items() if name not in images}
    known = all(
        isinstance(x, Tensor) and x.ndim and not any(map(name.count, _OTHER_MEDIA)) for name, x in images.items()
    )
    if len(ids) == 1 or not known:
        return
    rows = [rest | {name: _row_of(inputs[name], row) for name in by_token} for row in range(len(ids))]
    if not images:
        yield rows
        return
    pixels = max(images.values(), key=Tensor.numel)
    if placeholder is None or (sizes := _sizes(images, len(pixels))) is None:
        return
    bounds, counts = [0, *itertools.accumulate(sizes)], (ids == placeholder).sum(1).tolist()

    def dealt(cuts: list[int]) -> list[Inputs]:
        def part(value: Tensor, first: int, end: int) -> Tensor:
            return value[bounds[first] : bounds[end]] if len(value) == len(pixels) else value[first:end]

        return [
            row | {name: part(value, *cut) for name, value in images.items() if count}
            for row, count, cut in zip(rows, counts, itertools.pairwise(cuts), strict=True)
        ]

    # One each, where a row without images has only padding.
    if len(sizes) == len(ids) and all(
        count or not pixels[bounds[n] : bounds[n + 1]].any() for n, count in enumerate(counts)
    ):
        yield dealt(list(range(len(ids) + 1)))
    # In proportion to the placeholders.
    total = max(sum(counts), 1)
    shares = [count * len(pixels) / total for count in itertools.accumulate(counts, initial=0)]
    if sum(counts) and set(shares) <= set(bounds):
        yield dealt([bisect.bisect_left(bounds, share) for share in shares])


def _is_by_token(name: str, value: Any) -> bool:
    named = name in ("input_ids", "attention_mask", "position_ids") or name.endswith("token_type_ids")
    return named and isinstance(value, Tensor)


def _row_of(value: Tensor, row: int) -> Tensor:
    """Its rows are the last dimension but one. Positions may have one row for all."""
    return value.narrow(-2, row % value.shape[-2], 1)


def _sizes(images: Mapping[str, Tensor], pieces: int) -> list[int] | None:
    """How many of the pixels' `pieces` each image has. Where it is not one, a tensor of grids or counts says."""
    others = [value for value in images.values() if len(value) != pieces]
    if not others:
        return [1] * pieces
    for value in others if len({len(value) for value in others}) == 1 else ():
        if not value.is_floating_point() and sum(sizes := value.reshape(len(value), -1).prod(1).tolist()) == pieces:
            return list(sizes)
    return None
