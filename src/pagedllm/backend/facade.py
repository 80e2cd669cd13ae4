"""Letting stock `generate` prepare a call, and taking over where it would start to decode.

A facade is a shallow copy of the model for one call. Its class overrides private methods of
`GenerationMixin`, and this is the only module that names them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from pagedllm.backend import arguments, right_padding, rules
from pagedllm.backend.forward import Forward
from pagedllm.backend.free_running import FreeRun
from pagedllm.backend.returning import final_cache
from pagedllm.backend.rules import Rules
from pagedllm.backend.session import Session
from pagedllm.engine.lifecycle import registry
from pagedllm.errors import LimitError, UnsupportedError
from pagedllm.interrupts import then_surely
from pagedllm.models import modes
from pagedllm.models.columns import is_multimodal
from pagedllm.models.layers import rope
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.watching import patches
from pagedllm.models.watching.user_code import from_library
from pagedllm.runner.capture_lock import without_recording

_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
_UPDATE = "_update_model_kwargs_for_generation"
_PREPARE = "prepare_inputs_for_generation"
# In preparing a call, Qwen's multimodal models note how its images shift the positions, for the next turn of a chat.
_SHIFT = "rope_deltas"
# With a model's own version of any of these, the engine cannot run rows by itself.
_LOOP_HELPERS = (_PREPARE, "_get_logits_processor", "_get_stopping_criteria", "_prefill", _UPDATE)


class NeedsLockstepError(Exception):
    """The call was to be submitted only, but it cannot run without its caller."""


class StartedError(Exception):
    """It carries a refusal that came too late for a fallback, such as one from a callback's own call."""


def start(
    stock: Callable[..., Any], model: Any, given: dict[str, Any], cache_salt: str | None, submit_only: bool
) -> Any:
    """Run `stock(model, **given)` on the engine. Returns a `FreeRun` to wait for, or else the result.

    `UnsupportedError` and `LimitError` come only before any work, so stock can still run the call.
    """
    arguments.check_settings(given)
    for mode in modes.users_modes():
        raise arguments.refuse(f"a call under the torch mode {mode}", "the engine's thread would not be under it")
    # It could mask columns anew, and the engine would then compute the others again, where stock keeps their keys.
    if not from_library(getattr(model, _UPDATE)):
        raise arguments.refuse(f"a model with its own {_UPDATE}", "the engine keeps the mask and the cache itself")
    session = Session(model, registry.attachment(model).engine(model), given, cache_salt)
    for name in _LOOPS:
        if _overrides(model, name):
            raise arguments.refuse(f"a model with its own {name}", "the engine stands in for transformers' loop only")
    # These models' own version only drops the cache, where the engine does too.
    restarts = model.config.model_type in rope.RESTARTING and from_library(getattr(model.__class__, _PREPARE))
    facade: Any = object.__new__(_facade_class(model.__class__, restarts))
    users = bool(given.get("logits_processor") or given.get("stopping_criteria"))
    forward = Forward(session)
    vars(facade).update(
        vars(model), _session=session, _forward=forward, _has_users_code=users, _submit_only=submit_only
    )
    shifts = [(vars(module), vars(module)[_SHIFT]) for module in model.children() if _SHIFT in vars(module)]
    try:
        return then_surely(lambda: stock(facade, **given | {"streamer": session.streamer}), forward.close)
    except Exception as error:
        if not session.started:
            for attributes, shift in shifts:
                attributes[_SHIFT] = shift
        elif isinstance(error, UnsupportedError | LimitError):
            raise StartedError(error) from None
        raise


def _free_rules(facade: Any, input_ids: Tensor, processors: Any, criteria: Any, mask: Tensor | None) -> Rules | None:
    """Those for the engine to run the rows by itself, unless something needs stock's own loop."""
    session: Session = facade._session
    config, engine = session.config, session.engine
    if facade._has_users_code or any(_overrides(facade, name) for name in _LOOP_HELPERS):
        return None
    found = rules.translate(processors, criteria, config.do_sample, input_ids.shape[1])
    if found is None or _any_patched(processors, criteria):
        return None
    # Without the prompt's ids, stock's penalty skips as many tokens of the answer as the prompt had padding.
    if found.unpenalised is not None and int(torch.as_tensor(found.unpenalised).max()) > input_ids.shape[1]:
        return None
    # A time limit stops all rows at one length, so they must all start at once. Ranks' clocks would differ.
    if found.deadline is not None and (len(input_ids) > engine.options.max_num_seqs or not engine.alone):
        return None
    if facade._submit_only and (found.deadline is not None or session.cache is not None):
        return None
    if config.return_dict_in_generate and config.output_scores and _is_right_padded(input_ids, mask):
        return None
    return found


def _is_right_padded(input_ids: Tensor, mask: Tensor | None) -> bool:
    return mask is not None and mask.shape == input_ids.shape and not mask[:, -1].all()


def _overrides(model: Any, name: str) -> bool:
    function = getattr(getattr(model, name), "__func__", None)
    return function is not getattr(GenerationMixin, name) or not from_library(function)


def _any_patched(processors: Any, criteria: Any) -> bool:
    return any(patches.is_patched(type(item)) for item in (processors, criteria, *processors, *criteria))


def _lockstep(loop: Callable[..., Any]) -> Callable[..., Any]:
    """One of stock's decoding loops, with the engine behind its forward passes."""

    @functools.wraps(loop)  # stock reads the signature
    def run(
        self: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **more: Any
    ) -> Any:
        if self._submit_only:
            raise NeedsLockstepError
        arguments.check_settings(more)
        session: Session = self._session
        self._forward.check(input_ids, more)
        if session.streamer is not None:
            more["streamer"] = session.streamer.streamer
        if _is_right_padded(input_ids, more.get("attention_mask")):
            right_padding.hide(logits_processor, more["attention_mask"])
            right_padding.hide(stopping_criteria, more["attention_mask"])
        cache = self._forward.open_cache()
        more.update({CACHE_ARGUMENT: cache, "use_cache": True, "logits_to_keep": 1})

        output = without_recording(
            lambda: loop(self, input_ids, logits_processor, stopping_criteria, generation_config, **more)
        )
        if isinstance(output, Tensor) and not cache.wants.past:
            return output
        history = cache.history
        assert history is not None
        final = without_recording(lambda: final_cache(session, history, cache.finish(), cache.wants))
        return output if isinstance(output, Tensor) else type(output)(**{**output, CACHE_ARGUMENT: final})

    return run


@functools.cache
def _facade_class(base: Any, plain_inputs: bool) -> type:
    """With `plain_inputs`, it has stock's `prepare_inputs_for_generation` in place of the model's."""

    class Facade(base):
        _session: Session
        _forward: Forward
        _has_users_code: bool
        _submit_only: bool

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._forward.run(*args, **kwargs)

        def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
            config, model_inputs = super()._prepare_generation_config(*args, **kwargs)
            arguments.check_settings(vars(config))
            self._session.config, config.prefill_chunk_size = config, None  # the engine cuts prompts itself
            return config, model_inputs

        def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
            super()._validate_model_kwargs(model_kwargs)  # first, so that a typo gets stock's error
            arguments.check_model_inputs(model_kwargs, is_multimodal(self))
            self._session.take_cache(model_kwargs.get(CACHE_ARGUMENT))

        def _prepare_multimodal_encoder_kwargs_for_generation(self, model_kwargs: dict[str, Any]) -> dict[str, Any]:
            return model_kwargs  # the vision tower runs a moment later, and only for images that are new

        def _expand_inputs_for_generation(
            self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Any = None, **inputs: Any
        ) -> Any:
            expand = base._expand_inputs_for_generation
            if is_multimodal(self) and (text := self._session.read_media(input_ids, inputs)) is not None:
                self.__class__, inputs = _facade_class(base, True), text
                expand = GenerationMixin._expand_inputs_for_generation if from_library(expand) else expand
            # It is a static method in some releases.
            takes_self = "self" in inspect.signature(expand).parameters
            return expand(*[self] * takes_self, expand_size=expand_size, input_ids=input_ids, **inputs)

        def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
            if self._session.cache is not None:
                base._prepare_cache_for_generation(self, generation_config, *args, **kwargs)  # which only checks it
            by_length = self._session.engine.model.paging.rope
            if by_length and not generation_config.use_cache and generation_config.max_length > by_length.threshold + 1:
                raise arguments.refuse("use_cache=False here", "past its RoPE's threshold, it would change the answer")

        def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
            return False

        def heal_tokens(self, *args: Any, **kwargs: Any) -> Any:
            if self._session.is_salted:
                raise arguments.refuse("token_healing with cache_salt", "its own calls of generate would have no salt")
            # It makes calls of generate of its own, which must be the model's and not this copy's.
            return self._session.model.heal_tokens(*args, **kwargs)

        def _sample(
            self, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **more: Any
        ) -> Any:
            found = _free_rules(self, input_ids, logits_processor, stopping_criteria, more.get("attention_mask"))
            if found is None:
                loop = _lockstep(base._sample)
                return loop(self, input_ids, logits_processor, stopping_criteria, generation_config, **more)
            arguments.check_settings(more)
            pad = generation_config._pad_token_tensor  # without one there is no end token, and no row is short
            return FreeRun(self._session, input_ids, more, found, logits_processor, 0 if pad is None else int(pad))

        _beam_search = _lockstep(base._beam_search)
        _assisted_decoding = _lockstep(base._assisted_decoding)

    if plain_inputs:
        setattr(Facade, _PREPARE, getattr(GenerationMixin, _PREPARE))
    Facade.__name__, Facade.__qualname__ = base.__name__, base.__qualname__  # stock goes by the name in places
    return Facade
