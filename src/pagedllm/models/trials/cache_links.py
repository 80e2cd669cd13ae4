"""Which layer of transformers' cache holds the keys and values of each call of attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

import pagedllm_kernels
from pagedllm.models.attach import plain_shadow
from pagedllm.models.layers import attention
from pagedllm.models.layers.attention import Past
from pagedllm.models.modes import without_gradients
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.trials.probe import row_of_prompt
from pagedllm.models.trials.recorder import RecordingStep


class Link(NamedTuple):
    call: int
    layer: int
    swapped: bool  # the cache holds as its keys what attention is given as values, as latent attention does
    dtypes: tuple[torch.dtype, torch.dtype]  # of the cache's keys and values


@without_gradients
def learn(model: Any, paged: PagedModel) -> list[Link] | None:
    """By one pass with a cache. `None` unless attention is given exactly what the cache holds."""
    row = row_of_prompt(2, paged.device)
    step = RecordingStep(model, row, pagedllm_kernels.reference, Past(), 1, 16)
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    inputs = {"input_ids": row.tokens[None], "position_ids": row.positions[None], CACHE_ARGUMENT: cache}
    try:
        with attention.running(step), paged.precision():
            plain_shadow(model, paged.roster)(**inputs, use_cache=True)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # it takes another path with a cache
        return None
    filled = {n: (x.keys, x.values) for n, x in enumerate(cache.layers) if getattr(x, "keys", None) is not None}
    links = []
    for call in (call for call, layer in enumerate(paged.layers) if layer.source is None):
        given = step.given[call]
        matches = (
            Link(call, layer, swapped, (held[0].dtype, held[1].dtype))
            for layer, held in filled.items()
            for swapped in (False, True)
            if all(map(_is_equal, given, held[::-1] if swapped else held))
        )
        if (link := next(matches, None)) is None:
            return None
        links.append(link)
        del filled[link.layer]
    return None if filled else links


def _is_equal(given: Tensor, held: Tensor) -> bool:
    return given.shape == held.shape and torch.equal(given, held.to(given))
