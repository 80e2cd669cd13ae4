"""The forward passes of a call in lockstep."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from pagedllm.backend import arguments, rows
from pagedllm.backend.lockstep import LockstepCache
from pagedllm.backend.returning import wants_of
from pagedllm.backend.session import Session
from pagedllm.engine.requests.spec import Wants
from pagedllm.models.private_names import CACHE_ARGUMENT


class Forward:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._max_tokens = 0
        self._caches: list[LockstepCache] = []

    def check(self, input_ids: Tensor, inputs: dict[str, Any]) -> None:
        """Refuse now what would otherwise show only after a draft model or the user's code had run."""
        session, config = self._session, self._session.config
        self._max_tokens = config.max_length - input_ids.shape[1]
        if inputs.get("inputs_embeds") is None:
            first = session.prompt(input_ids, inputs | {"position_ids": None}, self._max_tokens)
            wants_of(session, first, self._max_tokens)
        if session.given.get("position_ids") is not None and not config.use_cache:
            raise arguments.refuse("position_ids with use_cache=False", "stock may take them for packed sequences")
        guesses, rope = session.guesses, session.engine.model.paging.rope
        if guesses and rope and rope.stretch(input_ids.shape[1]) != rope.stretch(config.max_length - 1):
            raise arguments.refuse("assisted decoding here", "past its RoPE's threshold, drafts change the answer")
        if guesses and session.cache is not None and session.engine.model.paging.state_tokens:
            raise arguments.refuse("assisted decoding with a cache here", "a wrong draft would stay in its states")
        if guesses and session.carried:
            raise arguments.refuse("assisted decoding from a filled cache", "stock's first pass repeats its tokens")
        negative, mask = map(session.given.get, ("negative_prompt_ids", "negative_prompt_attention_mask"))
        if negative is not None and config.guidance_scale not in (None, 1):
            rows.checked(session.engine, session.limits, negative, mask, self._max_tokens, "negative_prompt_ids")
            if mask is not None and not mask[:, -1].all():
                raise arguments.refuse("right-padded negative_prompt_ids", "pad them on the left")

    def open_cache(self) -> LockstepCache:
        """The first is the call's own. Guidance runs a second sequence, which has no images and no carried past."""
        self._caches.append(LockstepCache(self._session.engine, 0 if self._caches else self._session.carried))
        return self._caches[-1]

    def run(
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
        session, cache = self._session, others.pop(CACHE_ARGUMENT, None)
        if cache is None:
            cache = self.open_cache()
        if not isinstance(cache, LockstepCache):
            raise arguments.refuse("prefix tuning", "it fills the cache with keys and values of its own")
        keeps = others.pop("use_cache", None) is not False
        for name in ("return_dict", "cache_position", "tokenizer", "assistant_tokenizer"):
            others.pop(name, None)
        arguments.check_model_inputs(others)

        # The tokens past the first that need logits are a draft of the answer.
        keep = max(logits_to_keep, 1)
        if cache.history is None:
            main, max_tokens = cache is self._caches[0], self._max_tokens - keep + 1
            history = session.begin(input_ids, inputs_embeds, attention_mask, position_ids, max_tokens, main)
            cache.wants = wants_of(session, history, max_tokens) if main else Wants()
        else:
            ids = None if input_ids is None or inputs_embeds is not None else rows.host_ids(input_ids)
            history = cache.continued(ids, attention_mask, position_ids)
        session.started = True
        if session.streamer is not None:
            session.streamer.release()
        logits, hidden = cache.extend(history, keep)
        if not keeps:  # guidance then sends its whole sequence each time
            cache.close()
        return CausalLMOutputWithPast(logits=logits, hidden_states=hidden, **{CACHE_ARGUMENT: cache if keeps else None})

    def close(self) -> None:
        for cache in self._caches:
            cache.close()
