"""Checking a padded batch before any of it runs."""

import numpy as np
from torch import Tensor

from pagedllm.backend import arguments
from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.limits import Limits
from pagedllm.errors import InvalidRequestError, LimitError, UnsupportedError


def host_ids(input_ids: Tensor) -> np.ndarray:
    if input_ids.ndim != 2 or input_ids.is_floating_point() or not len(input_ids):
        raise InvalidRequestError(
            f"input_ids must be integers of shape [batch, length], but is {input_ids.dtype} of {list(input_ids.shape)}."
        )
    return input_ids.cpu().numpy()


def host_mask(mask: Tensor | None, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    if tuple(mask.shape) != shape:
        raise InvalidRequestError(f"attention_mask has shape {list(mask.shape)}, but the input has {list(shape)}.")
    kept = mask.bool()
    if not (mask == kept).all():
        raise UnsupportedError('backend="paged" does not support values other than 0 and 1 in attention_mask.')
    return kept.cpu().numpy()


def checked(
    engine: Engine, limits: Limits, input_ids: Tensor, mask: Tensor | None, max_tokens: int, batch: str
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask on the host, once they have passed `check`."""
    ids = host_ids(input_ids)
    kept = host_mask(mask, ids.shape)
    check(engine, limits, ids, kept, max_tokens, batch)
    return ids, kept


def check(
    engine: Engine, limits: Limits, ids: np.ndarray, mask: np.ndarray, max_tokens: int, batch: str = "the input"
) -> None:
    """Raise unless every row of `ids`, `[batch, columns]`, can run for `max_tokens` more."""
    for index, (row, keep) in enumerate(zip(ids, mask, strict=True)):
        name, tokens = f"row {index} of {batch}", row[keep].tolist()
        limits.check_prompt(name, tokens)
        if len(tokens) + max_tokens > limits.max_model_len and not limits.extrapolates:
            raise LimitError(
                f"{name} has {len(tokens):,} tokens and may add {max_tokens:,}, but max_model_len is "
                f"{limits.max_model_len:,}. Lower max_new_tokens or raise max_model_len."
            )
        limits.check_fits(name, len(tokens), max_tokens)
        columns = np.flatnonzero(keep)
        if engine.model.counts_gaps and columns[-1] - columns[0] >= len(columns):
            raise UnsupportedError(
                'backend="paged" does not support gaps in attention_mask on a model with sliding windows, recurrent '
                "layers or ALiBi."
            )


def host_positions(positions: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if tuple(positions.shape) not in (shape[1:], (1, shape[1]), shape):
        raise arguments.refuse("position_ids", f"their shape is {list(positions.shape)}, not {list(shape)}")
    return np.broadcast_to(positions.cpu().numpy(), shape)


def check_positions(engine: Engine, least: int, most: int) -> None:
    """A step that failed would fail other callers too."""
    model = engine.model
    if not model.extrapolates and not 0 <= least <= most < (model.max_positions or 2**31):
        raise InvalidRequestError(
            f"position_ids run from {least} to {most}, but the model has {model.max_positions} positions."
        )
