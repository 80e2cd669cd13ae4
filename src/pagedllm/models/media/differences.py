"""What a language model is given for a prompt with images, less what it is given for the same tokens as text."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pagedllm.columns import PLAIN, Columns
from pagedllm.models import columns
from pagedllm.models.columns import DECODER, EMBEDDINGS, PICKED_BY, PLANES
from pagedllm.models.media import masks
from pagedllm.models.private_names import CACHE_ARGUMENT

_NO_COLUMNS = {"attention_mask", "input_ids", CACHE_ARGUMENT}


def flat_positions(positions: Tensor) -> tuple[Tensor, Tensor]:
    """From `[planes, batch, tokens]`: one position a token, and where that says all.

    A first plane of four only tells stock's masks where sequences begin.
    """
    return positions[-1], (positions[-3:] == positions[-1]).all(0)


class Passes:
    def __init__(
        self,
        given: Mapping[str, Any],
        text: Mapping[str, Any],
        positions: Tensor | None,
        window: int | None,
        refuse: Callable[[str], Exception],
    ) -> None:
        """The language model's arguments in both. Any difference that is no column is refused."""
        self._mask, self._window, self._refuse = given.get("attention_mask"), window, refuse
        if not isinstance(embeddings := given.get(EMBEDDINGS), Tensor):
            raise refuse("its language model is given no embeddings")
        self._shape = embeddings.shape[:2]
        self._differs = torch.zeros(self._shape, dtype=torch.bool)
        self._columns: dict[str, Tensor] = {DECODER + EMBEDDINGS: embeddings.cpu()}
        for name in sorted((given.keys() | text.keys()) - _NO_COLUMNS):
            if not is_same(given.get(name), text.get(name)):
                self._add(name, given, text.get(name))
        if positions is not None and positions.ndim == 3:
            planes = positions.cpu().expand(-1, *self._shape)
            if (planes != planes[0]).any():
                self._columns[PLANES] = planes.permute(1, 2, 0)
                self._differs |= ~flat_positions(planes)[1]

    def columns(self, row: int, mask: Tensor) -> Columns:
        """`mask` also covers the tokens that a cache holds."""
        if len(mask) < (width := self._shape[1]):
            raise self._refuse("it changes the number of tokens")
        kept, start = mask[-width:], int(mask[:-width].sum())
        differs = self._differs[row, kept]
        if (spans := masks.spans_of(self._mask, row, kept, start, self._window)) is None:
            raise self._refuse("its attention mask is neither causal nor made of blocks that see themselves")
        for span in spans:
            differs[span.start - start : span.end - start] = True
        if not (places := differs.nonzero()[:, 0].tolist()):
            return PLAIN
        inputs = {name: column[row, kept][: places[-1] + 1].clone() for name, column in self._columns.items()}
        if PLANES in inputs and places[-1] + 1 == len(differs) and len(set(inputs[PLANES][-1, -3:].tolist())) > 1:
            raise self._refuse("the prompt ends inside an image, so its answer would have no single position")
        stamps = columns.stamps(inputs, places, start)
        for span in spans:  # its first keys depend on its last token
            whole = b"".join([repr(span).encode(), *map(stamps.__getitem__, range(span.start, span.end))])
            stamps[span.start] = hashlib.sha256(whole).digest()
        return Columns(inputs, start, start + places[-1] + 1, stamps, spans)

    def _add(self, name: str, given: Mapping[str, Any], in_text: Any) -> None:
        value: Any = given.get(name)
        if self._is_per_token(value) and (value.is_floating_point() or self._is_picker(value)):
            self._columns[DECODER + name] = value = value.cpu()
            if isinstance(in_text, Tensor) and in_text.shape == value.shape:
                self._differs |= (value != in_text.cpu()).reshape(*self._shape, -1).any(-1)
            elif isinstance(in_text, Tensor):
                raise self._refuse("it changes the number of tokens")
            else:
                self._differs |= value if self._is_picker(value) else True
        elif picker := self._picker_of(value, given):
            picked = torch.stack([part.cpu() for part in value], 1)
            column = self._columns[DECODER + name + PICKED_BY + picker] = picked.new_zeros(
                self._shape + picked.shape[1:]
            )
            column[given[picker].cpu()] = picked
        else:
            raise self._refuse(f"its language model takes {name}, which is not a value for each token")

    def _is_per_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self._shape

    def _is_picker(self, value: Any) -> bool:
        return self._is_per_token(value) and value.dtype == torch.bool and value.ndim == 2

    def _picker_of(self, value: Any, given: Mapping[str, Any]) -> str | None:
        if not (isinstance(value, list | tuple) and value and all(isinstance(part, Tensor) for part in value)):
            return None
        pickers = (name for name in given.keys() - _NO_COLUMNS if self._is_picker(given[name]))
        return next((name for name in pickers if {len(part) for part in value} == {int(given[name].sum())}), None)


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second.to(first.device))
    return first is second or (isinstance(first, bool | int | float | str) and first == second)
