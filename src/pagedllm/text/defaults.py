"""What a model's `generation_config` and tokenizer say about decoding."""

from typing import Any

from pagedllm.sampling_params import SamplingParams


def end_tokens(config: Any, tokenizer: Any) -> frozenset[int]:
    ids = config.eos_token_id if isinstance(config.eos_token_id, list | tuple) else [config.eos_token_id]
    return frozenset(token for token in (*ids, getattr(tokenizer, "eos_token_id", None)) if token is not None)


def default_params(config: Any) -> SamplingParams:
    """The settings that stock `generate` would decode with."""
    named = {
        "top_p": config.top_p,
        "min_p": config.min_p,
        "repetition_penalty": config.repetition_penalty,
        "max_tokens": config.max_new_tokens,
        "stop": config.stop_strings,
        "temperature": config.temperature if config.do_sample else 0.0,
        "top_k": 50 if config.top_k is None else config.top_k,
    }
    return SamplingParams(**{name: value for name, value in named.items() if value is not None})
