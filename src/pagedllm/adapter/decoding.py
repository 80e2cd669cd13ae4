"""The layers of decoding settings that a framework's class has: the model's, a pipeline's, its own and a call's."""

from collections.abc import Mapping
from typing import Any

from pagedllm.adapter.salt import reveal_salt
from pagedllm.errors import UnsupportedError
from pagedllm.models import private_names
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.settings import DECODING_NAMES, from_config, in_our_words, to_params

__all__ = ["DECODING_NAMES", "check_decoding", "from_config", "from_pipeline", "sampling_params"]


def check_decoding(settings: Mapping[str, Any]) -> None:
    """Refuse by name what `sampling_params` would, without a model."""
    sampling_params({"max_tokens": 2**31}, settings)


def from_pipeline(pipeline: Any) -> dict[str, Any]:
    """The settings that a transformers pipeline would decode with, in our words."""
    config, arguments = private_names.pipeline_settings(pipeline)
    if config.max_new_tokens is None and config.max_length != pipeline.model.generation_config.max_length:
        raise UnsupportedError("PagedLLM cannot decode with the pipeline's max_length. Give it max_new_tokens.")
    settings = from_config(config) | in_our_words({name: arguments[name] for name in arguments.keys() - {"tokenizer"}})
    return settings | in_our_words({"eos_token_id": config.eos_token_id, "do_sample": bool(config.do_sample)})


def sampling_params(defaults: Mapping[str, Any], *layers: Mapping[str, Any]) -> SamplingParams:
    """`defaults` are in our words. Later layers win, but only where they give a value other than `None`."""
    merged = dict(defaults)
    for layer in layers:
        merged |= in_our_words(layer)
    return to_params(merged | {"cache_salt": reveal_salt(merged.get("cache_salt"))})
