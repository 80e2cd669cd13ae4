"""What the body of one of OpenAI's batch lines asks for. Each of its fields works, or fails its line by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pagedllm.checks import require
from pagedllm.errors import InvalidRequestError
from pagedllm.sampling_params import SamplingParams, StructuredOutputsParams
from pagedllm.text.prompts import Chat
from pagedllm.text.settings import DECODING_NAMES, in_our_words, to_params

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's has no limit.
_OF_CHAT = {
    "tools": "tools",
    "tool_choice": "tool_choice",
    "parallel_tool_calls": "parallel_tool_calls",
    "chat_template_kwargs": "template_arguments",
}
# Each with the value that asks for nothing.
_NEUTRAL = {
    "detokenize": True,
    "stream": False,
    "store": False,
    "echo": False,
    "service_tier": "auto",
    "modalities": ["text"],
}
SETTINGS = {"response_format", "top_logprobs", *_OF_CHAT, *DECODING_NAMES}


def chat_of(body: Mapping[str, Any], chat: Chat) -> Chat:
    arguments = body.get("chat_template_kwargs", {})
    require(isinstance(arguments, dict), "chat_template_kwargs", "an object", arguments)
    if "enable_thinking" in arguments:  # the line's word wins over the flag's
        chat = replace(chat, enable_thinking=None)
    return replace(chat, **{ours: body[name] for name, ours in _OF_CHAT.items() if name in body})


def params_of(body: Mapping[str, Any], is_chat: bool, flags: Mapping[str, Any]) -> SamplingParams:
    """Where the body is silent, the `flags` that were given decide, and then OpenAI's defaults."""
    given = {name: value for name, value in body.items() if name != "model" and not (is_chat and name in _OF_CHAT)}
    for name, neutral in _NEUTRAL.items():
        if given.pop(name, neutral) != neutral:
            raise InvalidRequestError(f'pagedllm generate cannot give what "{name}" asks for. Remove it.')
    if is_chat and isinstance(given.get("logprobs"), bool):
        given["logprobs"] = given.pop("top_logprobs", 0) if given["logprobs"] else None
    if given.get("top_logprobs"):
        raise InvalidRequestError('"top_logprobs" needs "logprobs": true, in a chat.')
    given.pop("top_logprobs", None)
    if "response_format" in given and (structure := _structure(given.pop("response_format"))) is not None:
        require("structured_outputs" not in given, "structured_outputs", "left out beside response_format", "given")
        given["structured_outputs"] = structure
    if unknown := sorted(given.keys() - DECODING_NAMES):
        raise InvalidRequestError(f'pagedllm generate has no setting "{unknown[0]}" for such a line. Remove it.')
    defaults = {"max_tokens": None if is_chat else _COMPLETION_TOKENS}
    skips = given.pop("skip_special_tokens", True)  # which `to_params` takes for a setting of stock's pipelines
    return replace(to_params({**defaults, **flags, **in_our_words(given)}, "Remove it"), skip_special_tokens=skips)


def _structure(given: Any) -> StructuredOutputsParams | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return StructuredOutputsParams(json=schema)
    raise InvalidRequestError('The type of "response_format" must be text, json_object, or json_schema with a schema.')
