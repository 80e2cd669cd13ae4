"""One call of `generate` on the engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from pagedllm.backend import adapters, arguments, carried, media, rows
from pagedllm.backend.completion import Gathered
from pagedllm.backend.history import History, counted_positions
from pagedllm.backend.lockstep import LockstepCache
from pagedllm.backend.returned_cache import ReturnedCache
from pagedllm.columns import PLAIN, Columns
from pagedllm.engine import call
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.requests.spec import Source, Wants
from pagedllm.errors import InvalidRequestError, LimitError
from pagedllm.models import columns
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.trials import cache_links

# A returned cache that would take more than this share of what the pool may take is computed only if it is read.
_RETURNED_SHARE = 0.25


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
        self.config: Any = None  # the call's `GenerationConfig`, once stock has prepared it
        self.cache: Any = None  # the user's
        self._carried = 0  # the tokens in it
        self._columns: list[Columns] | None = None  # of each row with media, before it is repeated for beams or samples
        self._given = given
        self._state = registry.attachment(model).state
        self._max_tokens = 0
        self._caches: list[LockstepCache] = []

    def take_cache(self, cache: Any) -> None:
        if cache is None:
            return
        self.cache, self._carried = cache, carried.length_of(cache)
        if not self.config.use_cache:
            raise carried.refuse("with use_cache=False, stock would give the model every token again")
        if self._links() is None:
            raise carried.refuse("this model's attention is not given just what its cache holds")

    def read_media(self, input_ids: Tensor, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """`inputs` as those of a call on text. `None` if they need the model's `prepare_inputs_for_generation`."""
        others = arguments.other_inputs(inputs)
        if self.config.token_healing and others:
            raise arguments.refuse(
                "token_healing with a processor's inputs", "it changes the tokens that they describe"
            )
        new = self._new_tokens(input_ids, inputs)
        if (reading := media.read(self.model, self.engine, input_ids, inputs, new, self.salt)) is None:
            arguments.check_model_inputs(inputs)
            return None
        self._columns = reading.columns
        if reading.columns is not None:
            self._check_media(inputs)
        text = {name: value for name, value in inputs.items() if name not in others}
        if reading.positions is not None:
            text["position_ids"] = torch.nn.functional.pad(reading.positions, (self._carried, 0)).expand(
                len(input_ids), -1
            )
        return text

    def prompt(self, input_ids: Tensor, inputs: dict[str, Any], max_tokens: int) -> History:
        """What stock's first pass would be given, where the model has no say in that."""
        ids, new = rows.host_ids(input_ids), self._new_tokens(input_ids, inputs)
        embeddings, positions, mask = map(inputs.get, ("inputs_embeds", "position_ids", "attention_mask"))
        embeddings, positions = None if embeddings is None else embeddings[:, -new:], _last(positions, new)
        if positions is None and mask is not None:
            positions = _last(mask.bool().cumsum(-1) - 1, new)
        history = self._begin(input_ids[:, -new:], embeddings, mask, positions, max_tokens)
        if self._carried and ids.shape == history.ids.shape:
            # The tokens that a cache is said to hold are never computed, but speculation guesses from them.
            said = ids[:, : self._carried]
            history.ids[:, : self._carried] = said * ((said >= 0) & (said < self.engine.limits.vocab_size))
        return history

    def wants(self, prompt: History, max_tokens: int) -> Wants:
        config, limits, rope = self.config, self.engine.limits, self.engine.model.paging.rope
        hidden = (config.return_dict_in_generate and config.output_hidden_states) or False
        if hidden and not config.use_cache:
            raise arguments.refuse("output_hidden_states with use_cache=False", "stock would repeat them at each step")
        longest = int(prompt.mask.sum(1).max()) + max_tokens - 1
        if (hidden or self.cache is not None) and rope and rope.restarts and rope.stretch(longest + 1):
            name = "output_hidden_states" if hidden else "past_key_values"
            raise arguments.refuse(f"{name} here", "past its RoPE's threshold, this model starts again")
        if self.cache is not None:
            carried.check_fit(
                self.cache, self._paged, self._links() or [], len(prompt.ids), prompt.width + max_tokens - 1
            )
        elif not (config.return_dict_in_generate and config.use_cache):
            return Wants(hidden=hidden)
        elif self._columns is None:
            small = len(prompt.ids) * (prompt.width + max_tokens) <= _RETURNED_SHARE * limits.whole_tokens
            exact = self.engine.options.kv_cache_dtype == "auto"
            return Wants(hidden=hidden, past=small and exact and self._links() is not None)
        elif self._links() is None:
            raise arguments.refuse("a returned cache here", "it cannot be read from the pages. Pass use_cache=False")
        if longest > limits.whole_tokens:
            raise LimitError(
                f"A row may reach {longest:,} tokens, but the KV pool holds {limits.whole_tokens:,} for a call that "
                f"takes or returns a cache. Ask for fewer or raise {limits.pool_setting}."
            )
        return Wants(hidden=hidden, past=True)

    def final_cache(self, history: History, found: list[Gathered], wants: Wants) -> Any:
        """The user's, brought up to date, or else one of our own."""
        if not wants.past:
            return ReturnedCache(self.model, history, self.engine.model, self._state) if self.config.use_cache else None
        cache = (
            DynamicCache(config=self.model.config.get_text_config(decoder=True)) if self.cache is None else self.cache
        )
        carried.append(cache, history, [row.past for row in found if row.past], self._paged, self._links() or [])
        return cache

    def check_lockstep(self, input_ids: Tensor, inputs: dict[str, Any]) -> None:
        """Refuse now what would otherwise show only after a draft model or the user's code had run."""
        config = self.config
        self._max_tokens = config.max_length - input_ids.shape[1]
        if inputs.get("inputs_embeds") is None:
            self.wants(self.prompt(input_ids, inputs | {"position_ids": None}, self._max_tokens), self._max_tokens)
        if self._given.get("position_ids") is not None and not config.use_cache:
            raise arguments.refuse("position_ids with use_cache=False", "stock may take them for packed sequences")
        guesses, rope = self._guesses, self.engine.model.paging.rope
        if guesses and rope and rope.stretch(input_ids.shape[1]) != rope.stretch(config.max_length - 1):
            raise arguments.refuse("assisted decoding here", "past its RoPE's threshold, drafts change the answer")
        if guesses and self.cache is not None and self.engine.model.paging.state_tokens:
            raise arguments.refuse("assisted decoding with a cache here", "a wrong draft would stay in its states")
        if guesses and self._carried:
            raise arguments.refuse("assisted decoding from a filled cache", "stock's first pass repeats its tokens")
        negative, mask = self._given.get("negative_prompt_ids"), self._given.get("negative_prompt_attention_mask")
        if negative is not None and config.guidance_scale not in (None, 1):
            rows.checked(self.engine, negative, mask, self._max_tokens, "negative_prompt_ids")
            if mask is not None and not mask[:, -1].all():
                raise arguments.refuse("right-padded negative_prompt_ids", "pad them on the left")

    def open_cache(self) -> LockstepCache:
        """The first is the call's own. Guidance runs a second sequence, which has no images and no carried past."""
        self._caches.append(LockstepCache(self.engine, 0 if self._caches else self._carried))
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
            history = self._begin(input_ids, inputs_embeds, attention_mask, position_ids, max_tokens, main)
            cache.wants = self.wants(history, max_tokens) if main else Wants()
        else:
            ids = None if input_ids is None or inputs_embeds is not None else rows.host_ids(input_ids)
            history = cache.continued(ids, attention_mask, position_ids)
        self.started = True
        if self.streamer is not None:
            self.streamer.release()
        logits, hidden = cache.extend(history, keep)
        if not keeps:  # guidance then sends its whole sequence each time
            cache.close()
        return CausalLMOutputWithPast(logits=logits, hidden_states=hidden, **{CACHE_ARGUMENT: cache if keeps else None})

    def close(self) -> None:
        for cache in self._caches:
            cache.close()

    @property
    def _paged(self) -> PagedModel:
        assert isinstance(self.engine.model, PagedModel)
        return self.engine.model

    @property
    def _guesses(self) -> bool:
        return bool(self.config.prompt_lookup_num_tokens) or self._given.get("assistant_model") is not None

    def _check_media(self, inputs: dict[str, Any]) -> None:
        """The media are read once, for the prompt. Stock must not let them reach the answer in another way."""
        if self._guesses and getattr(self.config, "assistant_ensemble_weight", None) is not None:
            raise arguments.refuse("assistant_ensemble_weight with images", "the assistant is given only the text")
        if (self._guesses or not self.config.use_cache) and media.ends_marked(inputs):
            raise arguments.refuse(
                "drafts or use_cache=False after a prompt that ends inside an image",
                "stock would take the answer for a part of it",
            )

    def _links(self) -> list[cache_links.Link] | None:
        return self.engine.kept("cache links", lambda: cache_links.learn(self.model, self._paged))

    def _new_tokens(self, input_ids: Tensor, inputs: dict[str, Any]) -> int:
        """As on stock, the input is the whole text, unless a longer mask shows that it is only what the cache lacks."""
        embeddings, mask = inputs.get("inputs_embeds"), self._given.get("attention_mask")
        width = (input_ids if embeddings is None else self._checked(embeddings)).shape[1]
        if not self._carried or (embeddings is None and mask is not None and mask.shape[-1] != width):
            return int(width)
        if width <= self._carried:
            raise carried.refuse(f"it holds {self._carried:,} tokens, and the input has no more than that")
        return int(width) - self._carried

    def _begin(
        self,
        input_ids: Tensor | None,
        embeddings: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        max_tokens: int,
        main: bool = True,
    ) -> History:
        """From the arguments of a first pass, once it is sure that the engine can run it."""
        past, of_media = (self._carried, self._columns) if main else (0, None)
        if embeddings is not None:
            table = self.model.get_input_embeddings().weight
            embeddings = self._checked(embeddings).detach().to(table.device, table.dtype, copy=True)
            new = np.zeros(embeddings.shape[:2], np.int64)
        else:
            assert input_ids is not None
            new = rows.host_ids(input_ids)
        if of_media is not None:
            new = np.where(new < self.engine.limits.vocab_size, new, 0)  # a placeholder need not be in the vocabulary
        ids = np.pad(new, ((0, 0), (past, 0)))
        kept = rows.host_mask(mask, ids.shape)
        rows.check(self.engine, ids, kept, max_tokens)
        if not kept[:, past:].any(1).all():
            raise carried.refuse("a row has no new token")
        places = counted_positions(kept)
        if positions is not None:
            places[:, past:] = rows.host_positions(positions, new.shape)
        else:
            places[kept[:, -1], past:] = np.arange(past, ids.shape[1])
        rows.check_positions(self.engine, places[kept].min(), places[kept].max() + max_tokens - 1)

        parcels = carried.to_parcels(self.cache, kept[:, :past], self._paged, self._links() or []) if past else None
        sources, chosen = [], adapters.of_rows(self.model, self.engine, len(ids))
        for row, own in enumerate(kept):
            found = PLAIN if of_media is None else of_media[row * len(of_media) // len(ids)]
            if embeddings is not None:
                found = columns.of_embeddings(embeddings[row, torch.from_numpy(own[past:])], int(own[:past].sum()))
            first_pass = int(places[row, own].max()) + 1
            sources.append(Source(self.salt, found, chosen[row], None if parcels is None else parcels[row], first_pass))
        return History(ids, kept, places, sources, list(range(len(ids))), past, embeddings)

    def _checked(self, embeddings: Tensor) -> Tensor:
        width = self.model.get_input_embeddings().weight.shape[1]
        if embeddings.ndim != 3 or embeddings.shape[2] != width or not embeddings.is_floating_point():
            raise InvalidRequestError(
                f"inputs_embeds must be floats of shape [batch, length, {width}], "
                f"but is {embeddings.dtype} of {list(embeddings.shape)}."
            )
        return embeddings


def _last(positions: Tensor | None, count: int) -> Tensor | None:
    return None if positions is None else positions[..., -count:]
