"""Hiding right padding from stock's processors and criteria, so that a row gets the answer it would get alone."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from pagedllm.backend import arguments

# These read the tokens before the next one, and treat every row alike.
_READERS = (
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.StopStringCriteria,
    transformers.WatermarkLogitsProcessor,
)
# These have taken in the padded batch as a whole.
_REFUSED = {
    transformers.EncoderNoRepeatNGramLogitsProcessor: "encoder_no_repeat_ngram_size",
    transformers.EncoderRepetitionPenaltyLogitsProcessor: "encoder_repetition_penalty",
    transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor: "guidance_scale",
}


def hide(items: list[Any], mask: Tensor) -> None:
    """Replace those of `items` that would read the padding of the prompts, whose mask is `[batch, columns]`."""
    for index, item in enumerate(items):
        if type(item) in _REFUSED:
            raise arguments.refuse(f"{_REFUSED[type(item)]} on a right-padded batch", "pad it on the left")
        if type(item) in _READERS:
            items[index] = _RowByRow(item, mask.bool())


class _RowByRow:
    def __init__(self, inner: Any, mask: Tensor) -> None:
        self._inner = copy.copy(inner)
        self._mask = mask
        if isinstance(getattr(inner, "prompt_ignore_length", None), Tensor):
            self._inner.prompt_ignore_length = None  # it counted left padding, which is dropped here too

    def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
        columns = self._mask.shape[1]
        results = []
        for index, row in enumerate(input_ids):
            # Beam search tests several candidates for each row.
            kept = self._mask[index * len(self._mask) // len(input_ids)]
            alone = torch.cat((row[:columns][kept], row[columns:]))[None]
            results.append(self._inner(alone, scores[index, None] if isinstance(scores, Tensor) else scores))
        return torch.cat(results)
