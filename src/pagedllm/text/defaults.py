"""What a model's `generation_config` and tokenizer say about decoding."""

from collections.abc import Mapping
from typing import Any

from pagedllm.checks import require
from pagedllm.errors import UnsupportedError
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.settings import from_config, to_params

# All that vLLM reads of a generation_config. It samples whatever do_sample says.
_VLLMS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "max_new_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class Defaults:
    """The params of a call that gives none: stock's, unless one of these two arguments of vLLM's asks for its rule."""

    def __init__(self, generation_config: Any = None, override_generation_config: Any = None) -> None:
        source, changes = generation_config, override_generation_config
        if source not in (None, "auto", "vllm"):
            raise UnsupportedError(
                'generation_config must be "auto" or "vllm". Pass a GenerationConfig of your own in model_kwargs.'
            )
        require(isinstance(changes, Mapping | None), "override_generation_config", "a dict", changes)
        for name in (changes or {}).keys() - set(_VLLMS):
            raise UnsupportedError(f"override_generation_config has no key {name}. Its keys are {', '.join(_VLLMS)}.")
        self._source, self._changes = source, dict(changes or {})
        self.vllms(None)  # a mistake should not cost a download

    def of_call(self, config: Any) -> SamplingParams:
        return self.vllms(config) if self._source or self._changes else default_params(config)

    def vllms(self, config: Any) -> SamplingParams:
        own = {} if self._source == "vllm" else {name: getattr(config, name, None) for name in _VLLMS}
        named = {name: value for name, value in (own | self._changes).items() if value is not None}
        return SamplingParams(max_tokens=named.pop("max_new_tokens", SamplingParams.max_tokens), **named)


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
