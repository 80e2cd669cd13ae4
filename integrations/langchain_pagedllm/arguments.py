"""From the arguments of HuggingFacePipeline, ChatHuggingFace and VLLM to our fields."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pagedllm import InvalidRequestError, UnsupportedError
from pagedllm.frameworks import DECODING_NAMES, OPTION_NAMES, PIPELINE_NAMES, TEXT_NAMES, hide_token

# Arguments that have one meaning here, and the values that ask for it.
_FIXED = {"task": ("text-generation",), "backend": ("default", "pipeline")}
_FIELD_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "stop_sequences": "stop",
    "request_timeout": "timeout",
}
# A pipeline must see max_length, or its default of 256 new tokens would win.
_ALSO_BY_NAME = TEXT_NAMES | {"max_length"}


def to_fields(owner: str, fields: Collection[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the `fields` of class `owner`. An argument that has no place among them is refused."""
    values = {name: value for name, value in given.items() if value is not None}
    for name, allowed in _FIXED.items():
        if (value := values.pop(name, allowed[0])) not in allowed:
            raise UnsupportedError(f"{owner} cannot run with {name}={value!r}. Leave it out.")
    values.pop("batch_size", None)  # the engine forms its own batches, and the answers are the same
    for alias, name in (*_FIELD_ALIASES.items(), ("pipeline", "model")):
        _put(values, name, values.pop(alias, None), alias)

    loading, decoding = dict(values.pop("model_kwargs", {})), dict(values.pop("pipeline_kwargs", {}))
    options = dict(values.pop("engine_kwargs", {}))
    for name, value in values.pop("vllm_kwargs", {}).items():
        _put(options, name, value, f"vllm_kwargs[{name!r}]")
    for alias, name in (("trust_remote_code", "trust_remote_code"), ("dtype", "dtype"), ("torch_dtype", "dtype")):
        _put(values, name, loading.pop(alias, None), f"model_kwargs[{alias!r}]")
    for name in loading.keys() & DECODING_NAMES:
        _put(decoding, name, loading.pop(name), f"model_kwargs[{name!r}]")
    _put(values, "cache_salt", decoding.pop("cache_salt", None), "pipeline_kwargs['cache_salt']")
    if given.get("pipeline") is not None:
        loading = {}  # to HuggingFacePipeline, they are only a record of how its model was loaded
    for name in ("token", "revision"):
        _put(loading, name, values.pop(name, None), name)
    _put(loading, "cache_dir", values.pop("download_dir", None), "download_dir")
    _put(loading, "device_map", values.pop("device_map", None), "device_map")
    _put(loading, "device_map", _device_map(values.pop("device", None)), "device")

    for name in [name for name in values if name not in fields]:
        if name not in OPTION_NAMES | DECODING_NAMES:
            raise InvalidRequestError(f"{owner} has no argument {name}. Its arguments are listed in docs/langchain.md.")
        _put(options if name in OPTION_NAMES else decoding, name, values.pop(name), name)
    return values | {"model_kwargs": hide_token(loading), "pipeline_kwargs": decoding, "engine_kwargs": options}


def to_decoding(given: Mapping[str, Any]) -> dict[str, Any]:
    """One layer of decoding settings, with the spellings that only LangChain has put in the core's words."""
    layer = {name: value for name, value in given.items() if value is not None}
    _put(layer, "stop", layer.pop("stop_sequences", None), "stop_sequences")
    if "prompt_logprobs" in layer:
        raise UnsupportedError("LangChain's results have no place for prompt_logprobs. Use pagedllm.LLM.")
    return layer


def for_pipeline(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What a transformers pipeline would be called with. `layers` are pairs, as `over` makes them."""
    arguments: dict[str, Any] = {}
    for place, layer in enumerate(layers):
        arguments |= {name: layer[name] for name in layer.keys() & (_ALSO_BY_NAME if place % 2 else PIPELINE_NAMES)}
        if layer.get("skip_prompt"):
            arguments["return_full_text"] = False
    return arguments


def for_core(layers: Sequence[Mapping[str, Any]], has_pipeline: bool) -> list[dict[str, Any]]:
    """`layers` without what a pipeline sees to, and with the two settings for logprobs as one."""
    left_out = TEXT_NAMES - {"skip_special_tokens"} if has_pipeline else ()
    plain = [{name: value for name, value in layer.items() if name not in left_out} for layer in layers]
    logprobs = alternatives = None  # each may come from a different layer
    for layer in plain:
        if not (layer.pop("skip_prompt", True) or has_pipeline):
            raise UnsupportedError("skip_prompt=False needs pipeline= or from_model_id. Use one, or leave it out.")
        logprobs = layer.pop("logprobs", logprobs)
        if "top_logprobs" in layer and logprobs is not True:
            raise InvalidRequestError("top_logprobs needs logprobs=True beside it.")
        alternatives = layer.pop("top_logprobs", alternatives)
    count = (alternatives or 0) if logprobs is True else None if logprobs is False else logprobs
    return [*plain, {"logprobs": count}]


def over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Two layers that were given together: a temperature in one does not undo `do_sample=False` in the other."""
    first, second = to_decoding(weaker), to_decoding(stronger)
    if "do_sample" in first and "temperature" in second:
        second.setdefault("do_sample", first["do_sample"])
    return [first, second]


def _put(values: dict[str, Any], name: str, value: Any, spelled: str) -> None:
    if value is not None and values.setdefault(name, value) != value:
        raise InvalidRequestError(f"{spelled} disagrees with the {name} that is also given. Give only one.")


def _device_map(device: Any) -> Any:
    return "cpu" if device == -1 else f"cuda:{device}" if isinstance(device, int) else device
