"""What a model's `generation_config` and tokenizer say about decoding."""

from typing import Any

from pagedllm.sampling_params import SamplingParams
from pagedllm.text.settings import from_config, to_params


def end_tokens(config: Any, tokenizer: Any) -> frozenset[int]:
    ids = config.eos_token_id if isinstance(config.eos_token_id, list | tuple) else [config.eos_token_id]
    return frozenset(token for token in (*ids, getattr(tokenizer, "eos_token_id", None)) if token is not None)


def default_params(config: Any) -> SamplingParams:
    """The settings that stock `generate` would decode with. One that the engine does not have is refused."""
    settings = from_config(config)
    if not settings.keys() & {"max_tokens", "max_length"}:
        least = settings.get("min_tokens", settings.get("min_length", 0))
        settings["max_tokens"] = max(SamplingParams.max_tokens or 0, least)
    return to_params(settings, "It is in the model's generation_config. Pass SamplingParams")
