"""From a padded batch to the prompts in it."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pagedllm.engine.engine import Engine
from pagedllm.errors import InvalidRequestError, TooLargeError, UnsupportedError


class Row(NamedTuple):
    tokens: array[int]  # without padding
    right_padded: bool


def split(engine: Engine, input_ids: Tensor, mask: Tensor | None, max_tokens: int) -> list[Row]:
    """The rows of `input_ids`, `[batch, columns]`, once it is sure that each can run for `max_tokens`."""
    if input_ids.ndim != 2 or input_ids.is_floating_point() or not len(input_ids):
        raise InvalidRequestError(
            f"input_ids must be integers of shape [batch, length], but is {input_ids.dtype} of {list(input_ids.shape)}."
        )
    if mask is not None and mask.shape != input_ids.shape:
        raise InvalidRequestError(
            f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(input_ids.shape)}."
        )
    ids = input_ids.cpu().numpy()
    kept = np.ones(ids.shape, bool) if mask is None else mask.bool().cpu().numpy()
    limits = engine.limits
    windowed = any(layer.window for layer in engine.model.layers)

    rows = []
    for index, (row, keep) in enumerate(zip(ids, kept, strict=True)):
        name, tokens = f"row {index} of input_ids", row[keep].tolist()
        limits.check_prompt(name, tokens)
        if len(tokens) + max_tokens > limits.max_model_len and not limits.extrapolates:
            raise TooLargeError(
                f"{name} has {len(tokens):,} tokens and may add {max_tokens:,}, but max_model_len is "
                f"{limits.max_model_len:,}. Lower max_new_tokens or raise max_model_len."
            )
        limits.check_fits(name, len(tokens), max_tokens)
        columns = np.flatnonzero(keep)
        if windowed and columns[-1] - columns[0] >= len(columns):
            # Stock's window counts masked columns, and pages do not hold them.
            raise UnsupportedError('backend="paged" does not support gaps in attention_mask on a sliding-window model.')
        rows.append(Row(array("i", tokens), right_padded=not keep[-1]))
    return rows
