"""From the constructor arguments of `HuggingFaceLLM` and `Vllm` to the fields of `PagedLLM`."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from llama_index.core.constants import DEFAULT_NUM_OUTPUTS
from llama_index.core.prompts import PromptTemplate
from torch import nn
from transformers import AutoTokenizer

from pagedllm import InvalidRequestError, UnsupportedError
from pagedllm.frameworks import (
    DECODING_NAMES,
    DEFAULT_MODEL,
    OPTION_NAMES,
    LazyModel,
    Patience,
    check_decoding,
    hide_token,
    reveal_token,
)

# None of these can change an answer: only token ids reach the model, and nothing is padded or swapped out.
_WITHOUT_EFFECT = {"tokenizer_outputs_to_remove"}
_TOKENIZER_WITHOUT_EFFECT = {"max_length", "padding_side"}
_VLLM_WITHOUT_EFFECT = {"swap_space"}
_BESIDE_A_MODEL = ("generate_kwargs", "stopping_ids", "tokenizer_kwargs", "tokenizer_outputs_to_remove")
_FOR_LOADING = {"device_map": "device_map", "download_dir": "cache_dir", "revision": "revision", "token": "token"}


def parse(
    model: Any, tokenizer: Any, arguments: Mapping[str, Any], field_names: Collection[str]
) -> tuple[LazyModel, dict[str, Any]]:
    """The model, and values for the fields. An argument that is neither is refused."""
    rest = {name: value for name, value in arguments.items() if value is not None and name not in _WITHOUT_EFFECT}
    if rest.pop("api_url", ""):
        raise UnsupportedError("PagedLLM runs the model in this process, so it has no use for api_url. Leave it out.")

    # HuggingFaceLLM's spellings mark a migration. `from_dict` gives them too, but always with template_text.
    spellings = {"model_name", "tokenizer_name", *(_BESIDE_A_MODEL if isinstance(model, nn.Module) else ())}
    is_named_as_before = any(arguments.get(name) is not None for name in spellings)
    fields: dict[str, Any] = {}
    Patience(rest.get("timeout"), rest.get("max_retries"))
    lazy = _model(model, tokenizer, rest, fields)
    names_temperature = "temperature" in rest
    _decoding(rest, fields)
    if "template_text" not in rest and (is_named_as_before or lazy.is_pipeline):
        fields.update(template_text=False, stock_text=rest.get("stock_text", True))
        if not lazy.is_pipeline and fields["max_new_tokens"] is None:
            fields["max_new_tokens"] = DEFAULT_NUM_OUTPUTS
    if names_temperature and (rest | fields).get("stock_text"):  # unlike one in generate_kwargs, it means sampling
        fields["generate_kwargs"].setdefault("do_sample", True)
    # HuggingFaceLLM's default wrapper changes nothing, and must not be taken for the model's prompt format.
    wrapper = rest.pop("query_wrapper_prompt", "{query_str}")
    if getattr(wrapper, "template", wrapper) != "{query_str}":
        fields["query_wrapper_prompt"] = PromptTemplate(wrapper) if isinstance(wrapper, str) else wrapper
    if unknown := sorted(rest.keys() - set(field_names)):
        raise InvalidRequestError(f"PagedLLM has no argument {', '.join(unknown)}.")
    return lazy, rest | fields


def check_one_answer(settings: Mapping[str, Any]) -> None:
    """Refuse decoding settings whose results a LlamaIndex response has no place for."""
    for name, allowed in (("n", 1), ("num_return_sequences", 1), ("prompt_logprobs", None)):
        if settings.get(name) not in (None, allowed):
            raise UnsupportedError(
                f"A LlamaIndex response has no place for the results of {name}={settings[name]}. Use pagedllm.LLM."
            )


def _model(model: Any, tokenizer: Any, rest: dict[str, Any], fields: dict[str, Any]) -> LazyModel:
    """Moves the arguments that are about loading from `rest` to `fields`."""
    label = None
    if model is None or _is_name(model):
        model = _one({"model": model, "model_name": rest.pop("model_name", None)})
    else:
        label = rest.pop("model_name", None)
    model = _one({"model": model, "pipeline": rest.pop("pipeline", None)})
    model = DEFAULT_MODEL if model is None else model

    loading = dict(rest.pop("model_kwargs", {}))
    dtypes = {name: loading.pop(name, None) for name in ("dtype", "torch_dtype")}
    dtypes = {f"model_kwargs' {name}": value for name, value in dtypes.items()} | {"dtype": rest.pop("dtype", None)}
    dtype = _one(
        {name: str(value).removeprefix("torch.") for name, value in dtypes.items() if value not in (None, "auto")}
    )
    trust = any([rest.pop("trust_remote_code", False), loading.pop("trust_remote_code", False)])
    if rest.get("device_map") == "auto":  # which is where a model goes anyway
        del rest["device_map"]
    for name, key in _FOR_LOADING.items():
        if name in rest:
            if not _is_name(model):
                raise InvalidRequestError(f"{name} is for loading, but the model is already loaded.")
            loading[key] = _one({name: rest.pop(name), f"model_kwargs' {key}": loading.get(key)})

    options = {name: value for name, value in rest.pop("vllm_kwargs", {}).items() if name not in _VLLM_WITHOUT_EFFECT}
    for name in OPTION_NAMES & rest.keys():
        options[name] = _one({name: rest.pop(name), f"vllm_kwargs' {name}": options.get(name)})

    tokenizer_name = rest.pop("tokenizer_name", None)
    if tokenizer is None or _is_name(tokenizer):
        tokenizer = tokenizer_name = _one({"tokenizer": tokenizer, "tokenizer_name": tokenizer_name})
    settings = {k: v for k, v in rest.pop("tokenizer_kwargs", {}).items() if k not in _TOKENIZER_WITHOUT_EFFECT}
    if settings:
        source = model if tokenizer is None else tokenizer
        if not _is_name(source):
            raise InvalidRequestError("tokenizer_kwargs is for loading a tokenizer by name. Give tokenizer_name too.")
        # Left unsaid, transformers would ask at the terminal whether the tokenizer's own code may run.
        places = ("cache_dir", "token", *(("revision",) if source == model else ()))
        shared = {name: loading[name] for name in places if name in loading} | {"trust_remote_code": trust}
        tokenizer = AutoTokenizer.from_pretrained(source, **reveal_token(shared | settings))

    lazy = LazyModel(model, tokenizer, dtype or "auto", trust, loading, options)
    fields.update(
        model_name=label or lazy.name,
        tokenizer_name=tokenizer_name and os.fspath(tokenizer_name),
        tokenizer_kwargs=hide_token(settings),
        dtype=dtype or "auto",
        trust_remote_code=trust,
        model_kwargs=hide_token(loading),
        vllm_kwargs=options,
    )
    return lazy


def _decoding(rest: dict[str, Any], fields: dict[str, Any]) -> None:
    """Moves the decoding settings from `rest` to `fields`."""
    settings = dict(rest.pop("generate_kwargs", {}))
    for name in DECODING_NAMES & rest.keys():
        settings[name] = _one({name: rest.pop(name), f"generate_kwargs' {name}": settings.get(name)})
    check_decoding(settings)
    check_one_answer(settings)
    length = _one(
        {name: settings.pop(name, None) for name in ("max_tokens", "max_new_tokens", "max_completion_tokens")}
    )
    fields.update(max_new_tokens=length, cache_salt=settings.pop("cache_salt", None), generate_kwargs=settings)


def _one(spellings: Mapping[str, Any]) -> Any:
    """The value of a setting that can be given in several ways."""
    given = {name: value for name, value in spellings.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        raise InvalidRequestError(f"{' and '.join(given)} disagree. Give only one.")
    return first


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
