"""The cache in a result of `generate`, where it is too large to copy from the pages unasked, or cannot be."""

from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache

from pagedllm.backend.history import History
from pagedllm.errors import UnsupportedError
from pagedllm.models.layers import rope
from pagedllm.models.modes import without_gradients
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.shadow import make_shadow
from pagedllm.models.watching import changes
from pagedllm.models.watching.weights import Weights


class ReturnedCache(DynamicCache):
    """On first use, it runs stock's forward pass over the history and becomes a plain `DynamicCache`."""

    def __init__(self, model: Any, history: History, paged: Any, state: changes.State | None) -> None:
        """`state` is the model's when the call began."""
        weights = Weights(state.tensors if state else [], paged.kernels, paged.device)
        self._pending = (model, history, paged.autocast, paged.roster, state, weights, weights.checksums())

    def __getattr__(self, name: str) -> Any:
        self._fill()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._fill()
        return self.__reduce_ex__(protocol)

    @without_gradients
    def _fill(self) -> None:
        model, history, autocast, roster, state, weights, checksums = self._pending
        precision = torch.autocast(model.device.type, autocast, enabled=autocast is not None)
        with precision:
            now = changes.inspect(model)
            if state is not None and not roster.objection:
                now = replace(now, selection=state.selection)  # each row gets its own again
            if now != state or weights.checksums() != checksums:
                raise UnsupportedError(
                    'The cache that backend="paged" returns is computed on first use, but the model or its adapter has '
                    "changed since the call. Read the cache before the change."
                )
        by_length = rope.by_length(model.config.get_text_config(decoder=True))
        if any(not each.restarts and history.positions.max() >= each.threshold for each in by_length):
            raise UnsupportedError(
                'The cache that backend="paged" returns is computed in one pass, but past its RoPE\'s threshold this '
                'model gives each token its own frequencies. Use backend="transformers" if you need the cache.'
            )
        ids, mask, positions = (
            torch.tensor(part, device=model.device).long() for part in (history.ids, history.mask, history.positions)
        )
        embedded = 0 if history.embeddings is None else history.embeddings.shape[1]
        shadow: Any = make_shadow(model)
        rope.detach(shadow)
        if not roster.objection:
            roster.pin(shadow, [history.sources[origin].adapter.number for origin in history.origins])
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        for start, end, inputs in (
            (0, embedded, {"inputs_embeds": history.embeddings}),
            (embedded, history.width, {"input_ids": ids[:, embedded:]}),
        ):
            if start < end:
                inputs.update(
                    {CACHE_ARGUMENT: cache, "attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
                )
                with precision:
                    shadow.base_model(**inputs, use_cache=True)
        del self._pending
        self.__dict__ = vars(cache) | vars(self)
        self.__class__ = DynamicCache
