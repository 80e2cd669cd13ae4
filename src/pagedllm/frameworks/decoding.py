"""The layers of decoding settings that a framework's class has: the model's, a pipeline's, its own and a call's."""

from collections.abc import Mapping
from typing import Any

from pagedllm.checks import require_integer
from pagedllm.frameworks.beams import beam_params
from pagedllm.frameworks.secrets import reveal_salt
from pagedllm.sampling_params import SamplingParams
from pagedllm.text import settings
from pagedllm.text.settings import from_config, to_params

__all__ = ["DECODING_NAMES", "check_decoding", "from_config", "in_our_words", "sampling_params"]

DECODING_NAMES = settings.DECODING_NAMES | {"max_length"}


def check_decoding(layer: Mapping[str, Any]) -> None:
    """Refuse by name what `sampling_params` would, without a model."""
    sampling_params({"max_tokens": 2**31}, layer)


def in_our_words(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a caller's settings that have a value."""
    rest = dict(layer)
    require_integer("max_length", length := rest.pop("max_length", None), 1, optional=True)
    return settings.in_our_words(rest) | ({} if length is None else {"max_length": length})


def sampling_params(defaults: Mapping[str, Any], *layers: Mapping[str, Any]) -> SamplingParams:
    """`defaults` are in our words. Later layers win, but only where they give a value other than `None`."""
    merged = dict(defaults)
    for layer in layers:
        merged |= in_our_words(layer)
    merged["cache_salt"] = reveal_salt(merged.get("cache_salt"))
    require_integer("num_beams", beams := merged.get("num_beams", 1), 1)
    params = to_params(merged | {"num_beams": 1})
    return params if beams == 1 else beam_params(params, merged)
