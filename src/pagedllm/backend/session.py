"""One call of `generate` on the engine."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from pagedllm.backend import arguments, rows
from pagedllm.backend.history import History
from pagedllm.backend.lockstep import LockstepCache
from pagedllm.backend.returned_cache import ReturnedCache
from pagedllm.engine import call, registry
from pagedllm.engine.engine import Engine
from pagedllm.errors import InvalidRequestError
from pagedllm.models.private_names import CACHE_ARGUMENT


class HeldStreamer:
    """Stock sends a streamer the prompt early on. It waits here until the call can no longer fall back."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self._held: list[Tensor] = []

    def put(self, value: Tensor) -> None:
        self._held.append(value)

    def release(self) -> None:
        while self._held:
            self.streamer.put(self._held.pop(0))


class Session:
    def __init__(self, model: Any, engine: Engine, given: dict[str, Any], cache_salt: str | None) -> None:
        self.model = model
        self.engine = engine
        self.streamer = None if given.get("streamer") is None else HeldStreamer(given["streamer"])
        self.started = False  # from then on, the call cannot be handed to stock
        self.salt = call.salted(call.new_salt(engine), cache_salt)
        self.is_salted = cache_salt is not None
        self._given = given
        self._state = registry.attachment(model).state
        self._max_tokens = 0
        self._caches: list[LockstepCache] = []

    def check_lockstep(self, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> None:
        """Refuse now what would otherwise show only after a draft model or the user's code had run."""
        self._max_tokens = config.max_length - input_ids.shape[1]
        if inputs.get("inputs_embeds") is None:
            rows.checked(self.engine, input_ids, inputs.get("attention_mask"), self._max_tokens)
        if self._given.get("position_ids") is not None and not config.use_cache:
            raise arguments.refuse("position_ids with use_cache=False", "stock may take them for packed sequences")
        guesses = config.prompt_lookup_num_tokens or self._given.get("assistant_model") is not None
        rope = self.engine.model.paging.rope
        if guesses and rope and rope.stretch(input_ids.shape[1]) != rope.stretch(config.max_length - 1):
            raise arguments.refuse("assisted decoding here", "past its RoPE's threshold, drafts change the answer")
        negative, mask = self._given.get("negative_prompt_ids"), self._given.get("negative_prompt_attention_mask")
        if negative is not None and config.guidance_scale not in (None, 1):
            rows.checked(self.engine, negative, mask, self._max_tokens, "negative_prompt_ids")
            if mask is not None and not mask[:, -1].all():
                raise arguments.refuse("right-padded negative_prompt_ids", "pad them on the left")

    def open_cache(self) -> LockstepCache:
        self._caches.append(LockstepCache(self.engine, self.salt))
        return self._caches[-1]

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 1,
        **others: Any,
    ) -> Any:
        """Stands in for the model in stock's decoding loops."""
        cache = others.pop(CACHE_ARGUMENT, None)
        if cache is None:
            cache = self.open_cache()  # guidance runs a second sequence, and starts without one
        if not isinstance(cache, LockstepCache):
            raise arguments.refuse("prefix tuning", "it fills the cache with keys and values of its own")
        keeps = others.pop("use_cache", None) is not False
        for name in ("return_dict", "cache_position", "tokenizer", "assistant_tokenizer"):
            others.pop(name, None)
        arguments.check_model_inputs(others)

        if inputs_embeds is not None:
            inputs_embeds = self._checked(inputs_embeds)
            ids = np.zeros(inputs_embeds.shape[:2], np.int64)
        else:
            assert input_ids is not None
            ids = rows.host_ids(input_ids)
        # The tokens past the first that need logits are a draft of the answer.
        keep = max(logits_to_keep, 1)
        history = cache.prepare(ids, inputs_embeds, attention_mask, position_ids, self._max_tokens - keep + 1)
        self.started = True
        if self.streamer is not None:
            self.streamer.release()
        logits = cache.extend(history, keep)
        if not keeps:  # guidance then sends its whole sequence each time
            cache.close()
        return CausalLMOutputWithPast(logits=logits, **{CACHE_ARGUMENT: cache if keeps else None})

    def returned_cache(self, history: History) -> ReturnedCache:
        return ReturnedCache(self.model, history, self.engine.model, self._state)

    def close(self) -> None:
        for cache in self._caches:
            cache.close()

    def _checked(self, embeddings: Tensor) -> Tensor:
        table = self.model.get_input_embeddings().weight
        if embeddings.ndim != 3 or embeddings.shape[2] != table.shape[1] or not embeddings.is_floating_point():
            raise InvalidRequestError(
                f"inputs_embeds must be floats of shape [batch, length, {table.shape[1]}], "
                f"but is {embeddings.dtype} of {list(embeddings.shape)}."
            )
        return embeddings.detach().to(table.device, table.dtype, copy=True)
