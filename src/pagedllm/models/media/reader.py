"""From the inputs of a multimodal model's first pass to each row's columns."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pagedllm.columns import Columns
from pagedllm.errors import UnsupportedError
from pagedllm.models.media import splitting
from pagedllm.models.media.differences import Passes
from pagedllm.models.media.features import Features
from pagedllm.models.modes import without_gradients
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.private_names import CACHE_ARGUMENT, prompt_positions
from pagedllm.models.shadow import make_shadow
from pagedllm.models.watching.survey import is_remote
from pagedllm.models.watching.user_code import from_library

TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache", CACHE_ARGUMENT)


class _Reached(Exception):
    """It carries the arguments of the language model."""


class Reader:
    """For one state of a model. Any thread may use it."""

    def __init__(self, model: Any, paged: PagedModel, remembers: bool) -> None:
        """If it `remembers`, the features of an image that it has seen are not computed again."""
        decoder = model.get_decoder()
        # What such code does after the language model may depend on the images, and nothing would show it.
        for module in model.modules():
            if decoder in module.modules() and (is_remote(module) or not from_library(type(module).forward)):
                raise refuse(f"{type(module).__name__} is remote code or your own")
        if decoder is model:
            raise refuse("the model calls no language model that could be given them")
        self._paged = paged
        shadow: Any = make_shadow(model)
        self._shadow = shadow
        self._features = Features(model, shadow, paged) if remembers else None
        shadow.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        self._window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
        self._placeholder = getattr(model.config, "image_token_id", None)

    def positions(self, inputs: Mapping[str, Any]) -> Tensor:
        """Those that `generate` would make for a processor's output. Some models keep a part, so it asks the shadow."""
        positions: Tensor = prompt_positions(self._shadow, dict(inputs))
        return positions

    @without_gradients
    def columns(self, inputs: Mapping[str, Any], salt: bytes) -> list[Columns]:
        """`inputs` are the arguments of stock's first forward pass. The columns are those of the unmasked tokens."""
        if self._features is None or not self._features.is_usable:
            return self._read(inputs)
        with self._features.serving(salt):
            # A row by itself has the same images, whatever batch it comes in.
            for rows in splitting.ways(inputs, self._placeholder):
                try:
                    return [self._read(row)[0] for row in rows]
                except (ValueError, RuntimeError, IndexError):
                    continue  # the model has counted a row's images, and found too few or too many
            return self._read(inputs)

    def _read(self, inputs: Mapping[str, Any]) -> list[Columns]:
        ids: Tensor = inputs["input_ids"]
        text = {name: inputs[name] for name in TEXT_INPUTS if name in inputs}
        text["input_ids"] = ids.where(ids < self._paged.vocab_size, 0)
        passes = Passes(self._reach(inputs), self._reach(text), inputs.get("position_ids"), self._window, refuse)
        mask = inputs.get("attention_mask")
        if mask is None:
            past = 0 if inputs.get(CACHE_ARGUMENT) is None else int(inputs[CACHE_ARGUMENT].get_seq_length())
            mask = torch.ones(len(ids), past + ids.shape[1])
        return [passes.columns(row, kept) for row, kept in enumerate(mask.cpu().bool())]

    def _reach(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with self._paged.precision():
                self._shadow(**inputs)
        except _Reached as reached:
            named: dict[str, Any] = reached.args[0]
            return named
        raise refuse("the model never calls its language model as a module")


def refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(f"pagedllm cannot give this model images or other media: {cause}.")


def _stop(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> NoReturn:
    if any(argument is not None for argument in arguments):
        raise refuse("its language model is given arguments by their place")
    raise _Reached(named)
