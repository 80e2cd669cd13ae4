"""What one call of `generate` was given, and the rows that this makes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm.backend import adapters, arguments, carried, media, rows
from pagedllm.backend.history import History, counted_positions
from pagedllm.backend.listening import HeldStreamer
from pagedllm.columns import PLAIN, Columns
from pagedllm.engine import call
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.requests.spec import Source
from pagedllm.errors import InvalidRequestError
from pagedllm.models import columns
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.trials import cache_links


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
        self.carried = 0  # the tokens in it
        self.columns: list[Columns] | None = None  # of each row with media, before it is repeated for beams or samples
        self.given = given
        held = registry.attachment(model)
        self.state = held.state
        self.limits = engine.limits.with_length(engine.model, held.options.max_model_len())

    def take_cache(self, cache: Any) -> None:
        if cache is None:
            return
        self.cache, self.carried = cache, carried.length_of(cache)
        if not self.config.use_cache:
            raise carried.refuse("with use_cache=False, stock would give the model every token again")
        if self.links() is None:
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
        self.columns = reading.columns
        if reading.columns is not None:
            self._check_media(inputs)
        text = {name: value for name, value in inputs.items() if name not in others}
        if reading.positions is not None:
            text["position_ids"] = torch.nn.functional.pad(reading.positions, (self.carried, 0)).expand(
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
        history = self.begin(input_ids[:, -new:], embeddings, mask, positions, max_tokens)
        if self.carried and ids.shape == history.ids.shape:
            # The tokens that a cache is said to hold are never computed, but speculation guesses from them.
            said = ids[:, : self.carried]
            history.ids[:, : self.carried] = said * ((said >= 0) & (said < self.engine.limits.vocab_size))
        return history

    @property
    def paged(self) -> PagedModel:
        assert isinstance(self.engine.model, PagedModel)
        return self.engine.model

    @property
    def guesses(self) -> bool:
        return bool(self.config.prompt_lookup_num_tokens) or self.given.get("assistant_model") is not None

    def _check_media(self, inputs: dict[str, Any]) -> None:
        """The media are read once, for the prompt. Stock must not let them reach the answer in another way."""
        if self.guesses and getattr(self.config, "assistant_ensemble_weight", None) is not None:
            raise arguments.refuse("assistant_ensemble_weight with images", "the assistant is given only the text")
        if (self.guesses or not self.config.use_cache) and media.ends_marked(inputs):
            raise arguments.refuse(
                "drafts or use_cache=False after a prompt that ends inside an image",
                "stock would take the answer for a part of it",
            )

    def links(self) -> list[cache_links.Link] | None:
        return self.engine.kept("cache links", lambda: cache_links.learn(self.model, self.paged))

    def _new_tokens(self, input_ids: Tensor, inputs: dict[str, Any]) -> int:
        """As on stock, the input is the whole text, unless a longer mask shows that it is only what the cache lacks."""
        embeddings, mask = inputs.get("inputs_embeds"), self.given.get("attention_mask")
        width = (input_ids if embeddings is None else self._checked(embeddings)).shape[1]
        if not self.carried or (embeddings is None and mask is not None and mask.shape[-1] != width):
            return int(width)
        if width <= self.carried:
            raise carried.refuse(f"it holds {self.carried:,} tokens, and the input has no more than that")
        return int(width) - self.carried

    def begin(
        self,
        input_ids: Tensor | None,
        embeddings: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        max_tokens: int,
        main: bool = True,
    ) -> History:
        """From the arguments of a first pass, once it is sure that the engine can run it."""
        past, of_media = (self.carried, self.columns) if main else (0, None)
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
        rows.check(self.engine, self.limits, ids, kept, max_tokens)
        if not kept[:, past:].any(1).all():
            raise carried.refuse("a row has no new token")
        places = counted_positions(kept)
        if positions is not None:
            places[:, past:] = rows.host_positions(positions, new.shape)
        else:
            places[kept[:, -1], past:] = np.arange(past, ids.shape[1])
        rows.check_positions(self.engine, places[kept].min(), places[kept].max() + max_tokens - 1)

        parcels = carried.to_parcels(self.cache, kept[:, :past], self.paged, self.links() or []) if past else None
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
