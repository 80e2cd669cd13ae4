"""The table of decoding settings: from transformers', vLLM's or OpenAI's words to `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from transformers import GenerationConfig

from pagedllm.checks import is_integer, require, require_integer
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.sampling_params import SamplingParams

_FIELDS = frozenset(field.name for field in fields(SamplingParams))
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "stop_sequence": "stop",
    "eos_token_id": "stop_token_ids",
}
# What the sampler cannot do, each with the value that asks for nothing.
_NEUTRAL = {
    "best_of": 1,
    "constraints": False,
    "dola_layers": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": False,
    "force_words_ids": False,
    "forced_bos_token_id": False,
    "forced_eos_token_id": False,
    "guidance_scale": 1,
    "max_time": False,
    "num_beam_groups": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "return_full_text": False,
    "skip_special_tokens": True,
    "token_healing": False,
    "top_h": False,
    "use_beam_search": False,
    "watermarking_config": False,
}
_ONLY_FOR_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h")
# The answer is the same: nothing is padded, there are no beams, and no scores are returned.
_WITHOUT_EFFECT = frozenset(
    {"pad_token_id", "use_cache", "diversity_penalty", "early_stopping", "length_penalty", "renormalize_logits"}
)
DECODING_NAMES = (
    _FIELDS | _ALIASES.keys() | _NEUTRAL.keys() | _WITHOUT_EFFECT | {"do_sample", "min_length", "stopping_ids"}
)

# These say how stock's `generate` computes an answer, or what it returns beside it, but not what the answer is.
_STOCKS_OWN = frozenset(
    {
        *("cache_config", "cache_implementation", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "continuous_batching_config", "disable_compile"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight", "is_assistant"),
        *("assistant_lookbehind", "target_lookbehind", "num_assistant_tokens", "num_assistant_tokens_schedule"),
        *("max_matching_ngram_size", "prompt_lookup_num_tokens", "speculation_type", "use_mtp"),
        *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
        *("bos_token_id", "decoder_start_token_id", "transformers_version"),
    }
)
_CONFIG_NAMES = {name for name in vars(GenerationConfig()) if not name.startswith("_")} - _STOCKS_OWN - {"eos_token_id"}
# What stock transformers does where a generation_config is silent.
_STOCK = {"do_sample": False, "top_k": 50}
_UNKNOWN_WAY_OUT = "Remove it from the model's generation_config"


@dataclass(kw_only=True)
class StockParams(SamplingParams):
    """With what transformers' settings can mean and vLLM's cannot. The two lengths include the prompt."""

    min_length: int = 0
    max_length: int | None = None
    min_p_first: bool = True
    stops_wait: bool = True  # for `min_tokens`. Stock's `min_new_tokens` holds back only the end tokens.
    stopping_ids: frozenset[int] = frozenset()  # they end the answer, and no minimum holds them back


def tokens_before_stops(params: SamplingParams) -> int:
    """How many tokens an answer must have before a stop string can end it."""
    return 0 if isinstance(params, StockParams) and not params.stops_wait else params.min_tokens


def in_our_words(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a caller's settings that have a value. A name that is not in the table is an error."""
    named: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for spelling, value in given.items():
        if spelling not in DECODING_NAMES:
            known = ", ".join(sorted(_FIELDS | {"do_sample", "max_new_tokens"}))
            raise InvalidRequestError(f"PagedLLM has no decoding setting {spelling}. Its settings are {known}.")
        if value is None:
            continue
        name = _ALIASES.get(spelling, spelling)
        if name == "stop_token_ids" and isinstance(value, int):
            value = [value]
        if named.setdefault(name, value) != value:
            raise InvalidRequestError(f"{spelled[name]} is {named[name]!r} but {spelling} is {value!r}. Give only one.")
        spelled[name] = spelling
    if "temperature" in named:
        named.setdefault("do_sample", True)  # whoever names a temperature expects it to count
    if "min_tokens" in named:
        named["stops_wait"] = given.get("min_tokens") is not None
    return named


def from_config(config: Any) -> dict[str, Any]:
    """The settings of a `GenerationConfig` in our words, less its end tokens, which `LLM` reads itself."""
    named = {_ALIASES.get(name, name): getattr(config, name, None) for name in _CONFIG_NAMES}
    settings = _STOCK | {name: value for name, value in named.items() if value is not None}
    if config.min_new_tokens:
        settings["stops_wait"] = False
    return settings | {"min_p_first": False} if config.min_p else settings


def to_params(settings: Mapping[str, Any], way_out: str = "Pass {name}={neutral}") -> SamplingParams:
    """`settings` are in our words. `way_out` ends the error for one that the sampler does not have."""
    for name, value in settings.items():
        if _is_unsupported(name, value) and (name not in _ONLY_FOR_SAMPLING or settings.get("do_sample", True)):
            advice = way_out.format(name=name, neutral=_NEUTRAL[name]) if name in _NEUTRAL else _UNKNOWN_WAY_OUT
            raise UnsupportedError(
                f'The engine cannot decode with {name}={value!r}. {advice}, or use model.generate(backend="auto").'
            )
    named = {name: settings[name] for name in settings.keys() & _FIELDS}
    stocks = {name: settings[name] for name in ("min_p_first", "stops_wait") if not settings.get(name, True)}
    # As on stock, a count of new tokens wins over a length.
    if settings.get("min_length") and "min_tokens" not in named:
        require_integer("min_length", settings["min_length"], 0)
        stocks["min_length"] = settings["min_length"]
    if "max_length" in settings and "max_tokens" not in named:
        require_integer("max_length", settings["max_length"], 1)
        stocks["max_length"], named["max_tokens"] = settings["max_length"], None
    if (ids := settings.get("stopping_ids")) is not None:
        is_list = isinstance(ids, list | tuple | set) and all(map(is_integer, ids))
        require(is_list or is_integer(ids), "stopping_ids", "a list of token ids", ids)
        stocks |= {"stopping_ids": frozenset(ids if is_list else [ids])} if ids != [] else {}
    params = StockParams(**named, **stocks) if stocks else SamplingParams(**named)
    if not settings.get("do_sample", True):
        params.temperature = 0.0
    return params


def _is_unsupported(name: str, value: Any) -> bool:
    if name not in _NEUTRAL:
        # A newer transformers may have a field that the table has not.
        return name in _CONFIG_NAMES and name not in DECODING_NAMES and name != "max_length"
    # Zero equals False, but it is also a token.
    return value is not False if _NEUTRAL[name] is False else bool(value != _NEUTRAL[name])
