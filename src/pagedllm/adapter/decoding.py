"""From decoding settings in transformers' or vLLM's words to `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pagedllm.adapter.salt import reveal_salt
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models import private_names
from pagedllm.sampling_params import SamplingParams

_FIELDS = frozenset(field.name for field in fields(SamplingParams))
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "stop_sequence": "stop",
    "eos_token_id": "stop_token_ids",
    "stopping_ids": "stop_token_ids",
}
# What the sampler cannot do, each with the value that asks for nothing.
_NEUTRAL = {
    "num_beams": 1,
    "use_beam_search": False,
    "best_of": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "min_length": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": False,
    "forced_bos_token_id": False,
    "forced_eos_token_id": False,
    "max_time": False,
    "top_h": False,
    "watermarking_config": False,
    "return_full_text": False,
    "skip_special_tokens": True,
}
_WITHOUT_EFFECT = frozenset({"pad_token_id", "use_cache"})  # nothing is padded, and the answer is the same
DECODING_NAMES = _FIELDS | _ALIASES.keys() | _NEUTRAL.keys() | _WITHOUT_EFFECT | {"do_sample"}

# What stock transformers does where a generation_config is silent.
_STOCK = {"do_sample": False, "top_k": 50}


def check_decoding(settings: Mapping[str, Any]) -> None:
    """Refuse by name what `sampling_params` would, without a model."""
    sampling_params({"max_tokens": 2**31}, settings)


def from_config(config: Any) -> dict[str, Any]:
    """The settings of a `GenerationConfig`, less its end tokens, which `LLM` reads itself."""
    named = {name: getattr(config, name, None) for name in DECODING_NAMES - {"eos_token_id"}}
    return _STOCK | {name: value for name, value in named.items() if value is not None}


def from_pipeline(pipeline: Any) -> dict[str, Any]:
    """The settings that a transformers pipeline would decode with."""
    config, arguments = private_names.pipeline_settings(pipeline)
    if config.max_new_tokens is None and config.max_length != pipeline.model.generation_config.max_length:
        raise UnsupportedError("PagedLLM cannot decode with the pipeline's max_length. Give it max_new_tokens.")
    settings = from_config(config) | _in_our_words({name: arguments[name] for name in arguments.keys() - {"tokenizer"}})
    return settings | {"stop_token_ids": config.eos_token_id, "do_sample": bool(config.do_sample)}


def sampling_params(*layers: Mapping[str, Any]) -> SamplingParams:
    """Later layers win, but only where they give a value other than `None`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= _in_our_words(layer)
    for name in merged.keys() & _NEUTRAL.keys():
        if merged[name] != _NEUTRAL[name]:
            raise UnsupportedError(
                f"PagedLLM cannot decode with {name}={merged[name]!r}. Pass {name}={_NEUTRAL[name]}."
            )
    merged["cache_salt"] = reveal_salt(merged.get("cache_salt"))
    params = SamplingParams(**{name: merged[name] for name in merged.keys() & _FIELDS})
    if not merged.get("do_sample", True):
        params.temperature = 0.0
    return params


def _in_our_words(layer: Mapping[str, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for given, value in layer.items():
        if given not in DECODING_NAMES:
            known = ", ".join(sorted(_FIELDS | {"do_sample", "max_new_tokens"}))
            raise InvalidRequestError(f"PagedLLM has no decoding setting {given}. Its settings are {known}.")
        if value is None:
            continue
        name = _ALIASES.get(given, given)
        if name == "stop_token_ids" and isinstance(value, int):
            value = [value]
        if named.setdefault(name, value) != value:
            raise InvalidRequestError(f"{spelled[name]} is {named[name]!r} but {given} is {value!r}. Give only one.")
        spelled[name] = given
    if "temperature" in named:
        named.setdefault("do_sample", True)  # whoever names a temperature expects it to count
    return named
