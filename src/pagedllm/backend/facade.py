"""Letting stock `generate` prepare a call, and taking over where it would start to decode.

A facade is a shallow copy of the model for one call. Its class overrides private methods of
`GenerationMixin`, and this is the only module that names them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from pagedllm.backend import arguments, right_padding, rules
from pagedllm.backend.free_running import FreeRun
from pagedllm.backend.session import Session
from pagedllm.engine import registry
from pagedllm.errors import LimitError, UnsupportedError
from pagedllm.interrupts import then_surely
from pagedllm.models import modes, patches, rope
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.user_code import from_library
from pagedllm.runner.capture_lock import without_recording

_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
_UPDATE = "_update_model_kwargs_for_generation"
# With a model's own version of any of these, or with any of these arguments, the engine cannot run rows by itself.
_LOOP_HELPERS = (
    "prepare_inputs_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_prefill",
    "_prepare_position_ids_for_generation",
    _UPDATE,
)
# In these models, transformers overrides the two only for images and sound, or to drop the cache where the engine does.
_INPUT_HELPERS = ("prepare_inputs_for_generation", "_prepare_position_ids_for_generation")
_PLAIN_FOR_TEXT = (
    *("gemma3", "gemma3n", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v", "glm46v", "glm_ocr"),
    *rope.RESTARTING,
)
_NEED_STOCKS_LOOP = ("inputs_embeds", "position_ids", "streamer")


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
    given = arguments.without_text_marks(model, given)
    session = Session(model, registry.attachment(model).engine(model), given, cache_salt)
    for name in _LOOPS:
        if _overrides(model, name):
            raise arguments.refuse(f"a model with its own {name}", "the engine stands in for transformers' loop only")
    facade: Any = object.__new__(_facade_class(model.__class__))
    vars(facade).update(vars(model), _session=session, _plain=_is_plain(model, given), _submit_only=submit_only)
    try:
        return then_surely(lambda: stock(facade, **given | {"streamer": session.streamer}), session.close)
    except (UnsupportedError, LimitError) as error:
        if session.started:
            raise StartedError(error) from None
        raise


def _is_plain(model: Any, given: dict[str, Any]) -> bool:
    """Whether nothing in the model or the arguments needs stock's own loop."""
    if given.get("logits_processor") or given.get("stopping_criteria"):
        return False
    if any(given.get(name) is not None for name in _NEED_STOCKS_LOOP):
        return False
    # The facade's class puts stock's in place of some, unless the model holds one as an attribute.
    replaced = vars(_facade_class(model.__class__)).keys() - vars(model).keys()
    return not any(_overrides(model, name) for name in _LOOP_HELPERS if name not in replaced)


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
        session.check_lockstep(input_ids, generation_config, more)
        if session.streamer is not None:
            more["streamer"] = session.streamer.streamer
        if (mask := more.get("attention_mask")) is not None and mask.shape == input_ids.shape and not mask[:, -1].all():
            right_padding.hide(logits_processor, mask)
            right_padding.hide(stopping_criteria, mask)
        cache = session.open_cache()
        more.update({CACHE_ARGUMENT: cache, "use_cache": True, "logits_to_keep": 1})

        output = without_recording(
            lambda: loop(self, input_ids, logits_processor, stopping_criteria, generation_config, **more)
        )
        if isinstance(output, Tensor):
            return output
        assert cache.history is not None
        returned = session.returned_cache(cache.history) if generation_config.use_cache else None
        return type(output)(**{**output, CACHE_ARGUMENT: returned})

    return run


@functools.cache
def _facade_class(base: Any) -> type:
    class Facade(base):
        _session: Session
        _plain: bool
        _submit_only: bool

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._session.forward(*args, **kwargs)

        def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
            config, model_inputs = super()._prepare_generation_config(*args, **kwargs)
            arguments.check_settings(vars(config))
            return config, model_inputs

        def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
            super()._validate_model_kwargs(model_kwargs)  # first, so that a typo gets stock's error
            arguments.check_model_inputs(model_kwargs)

        def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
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
            config = generation_config
            if self._plain and not (config.return_dict_in_generate and (config.output_scores or config.output_logits)):
                arguments.check_settings(more)
                found = rules.translate(logits_processor, stopping_criteria, config.do_sample, input_ids.shape[1])
                if found is not None and not _any_patched(logits_processor, stopping_criteria):
                    return FreeRun(
                        self._session, input_ids, more.get("attention_mask"), found, config._pad_token_tensor, config
                    )
            return _lockstep(base._sample)(self, input_ids, logits_processor, stopping_criteria, config, **more)

        _beam_search = _lockstep(base._beam_search)
        _assisted_decoding = _lockstep(base._assisted_decoding)

    for name in _INPUT_HELPERS if getattr(base.config_class, "model_type", None) in _PLAIN_FOR_TEXT else ():
        if from_library(getattr(base, name)):
            setattr(Facade, name, getattr(GenerationMixin, name))
    Facade.__name__, Facade.__qualname__ = base.__name__, base.__qualname__  # stock goes by the name in places
    return Facade
