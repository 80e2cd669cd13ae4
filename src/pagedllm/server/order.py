"""What a request asks of `LLM`, and the fields that chats and completions share."""

import copy
import json
import secrets
from dataclasses import dataclass
from typing import Any

from pagedllm.sampling_params import SamplingParams
from pagedllm.server.errors import ApiError, bad
from pagedllm.server.fields import Fields
from pagedllm.server.limits import LISTS, LONGEST_FORM, LONGEST_SETTING, MOST_N, RANGES
from pagedllm.server.replies import Reply
from pagedllm.text import settings
from pagedllm.text.prompts import Prompt
from pagedllm.text.tokenizing import check_unicode

# A list of its own, so that a setting which `LLM` gains is not at once open to clients.
_DECODING = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "cache_salt"),
    *("top_k", "min_p", "typical_p", "repetition_penalty", "allowed_token_ids", "bad_words"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
_WITHOUT_EFFECT = (
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_REFUSED = {
    "store": (False, "The server keeps no completions."),
    "use_beam_search": (False, "Use n for several answers."),
}


@dataclass(frozen=True)
class Order:
    prompts: list[Prompt]
    params: SamplingParams
    reply: Reply

    def seeded(self) -> list[SamplingParams]:
        """For each prompt. `LLM` would take a missing seed from torch's generator, which a training loop relies on."""
        if self.params.seed is not None or not self.params.temperature:
            return [self.params] * len(self.prompts)
        each = [copy.copy(self.params) for _ in self.prompts]
        for params in each:
            params.seed = secrets.randbits(62)
        return each


def stream_settings(body: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with the usage."""
    with body.inner("stream_options") as options:
        options.drop("include_obfuscation")
        return body.take("stream", bool, default=False), options.take("include_usage", bool, default=False)


def decoding(body: Fields, prompts: int = 1) -> dict[str, Any]:
    """The request's decoding settings, in the words of `SamplingParams`."""
    body.drop(*_WITHOUT_EFFECT)
    body.refuse(_REFUSED)
    given = {name: value for name in _DECODING if (value := body.take(name)) is not None}
    for name, value in given.items():
        _check(name, value, prompts)
    if given.get("top_p") == 0:  # OpenAI allows it, and it leaves only the likeliest token
        given |= {"top_p": 1, "top_k": 1}
    n, structure = body.count("n", 1, MOST_N) or 1, _structure(body)
    if body.take("best_of", int) not in (None, 1, n):
        raise bad("best_of", "is not supported. Ask for n answers with logprobs, and choose among them.")
    check_form("response_format or structured_outputs", structure, n * prompts)
    return settings.in_our_words(given | {"n": n, "structured_outputs": structure})


def check_form(name: str, form: Any, answers: int) -> None:
    text = json.dumps(form, ensure_ascii=False)
    check_unicode(name, text)
    if len(text) * answers > LONGEST_FORM:
        raise ApiError(
            400,
            f"{name} has {len(text):,} characters as JSON, for each of {answers:,} answers, but all may have "
            f"{LONGEST_FORM:,}. Shorten it, or ask for fewer answers.",
        )


def _check(name: str, value: Any, prompts: int) -> None:
    text = json.dumps(value, ensure_ascii=False)
    if len(text) * prompts > LONGEST_SETTING:
        raise bad(name, f"may have at most {LONGEST_SETTING:,} characters as JSON, counted once for each prompt.")
    if name in LISTS:
        items, (most, longest) = value if isinstance(value, list) else [value], LISTS[name]
        if len(items) > most or sum(len(item) for item in items if isinstance(item, str)) > longest:
            raise bad(name, f"may have at most {most:,} strings, with {longest:,} characters in all.")
    check_unicode(name, text)
    numbers = value.values() if isinstance(value, dict) else [value]
    if any(isinstance(number, int) and not -(2**63) <= number < 2**63 for number in numbers):
        raise bad(name, "must fit in 64 bits.")
    if name in RANGES and isinstance(value, int | float) and not RANGES[name][0] <= value <= RANGES[name][1]:
        raise bad(name, "must be from {} to {}.".format(*RANGES[name]))


def _structure(body: Fields) -> dict[str, Any] | None:
    own: dict[str, Any] | None = body.take("structured_outputs", dict)
    with body.inner("response_format") as form:
        kind = form.choice("type", "text", "json_object", "json_schema", default="text")
        if kind == "text":
            return own
        if own is not None:
            raise bad("response_format", "and structured_outputs are both given. Give one.")
        if kind == "json_object":
            return {"json_object": True}
        with form.inner("json_schema") as described:
            described.drop("name", "description", "strict")  # the model sees no schema, and is always held to it
            return {"json": described.need("schema", dict)}
