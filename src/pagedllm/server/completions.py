"""Reading a request for `/v1/completions`."""

from typing import Any

from pagedllm.server.errors import bad
from pagedllm.server.fields import Fields
from pagedllm.server.limits import MOST_ECHOED, MOST_LOGPROBS, MOST_PROMPTS
from pagedllm.server.order import Order, decoding
from pagedllm.server.replies import TextReply
from pagedllm.text.prompts import Prompt
from pagedllm.text.settings import to_params


def read(body: Fields, tokenizer: Any, streams: bool) -> Order:
    body.refuse({"suffix": ("", "Write the model's own markers for it into the prompt.")})
    prompts = _prompts(body.need("prompt", str, list))
    named = decoding(body, len(prompts))
    echo, logprobs = body.take("echo", bool, default=False), body.count("logprobs", 0, MOST_LOGPROBS)
    only_echo = echo and named.get("max_tokens") == 0
    if echo and streams and (only_echo or logprobs is not None):
        raise bad("echo", "cannot stream with logprobs, or with max_tokens of 0. Set stream to false.")
    if echo and (named["n"] - 1) * sum(map(len, prompts)) * (1 if logprobs is None else logprobs + 2) > MOST_ECHOED:
        raise bad("echo", f"would repeat more than {MOST_ECHOED:,} characters, tokens and logprobs. Lower n.")
    if only_echo:
        named["max_tokens"] = 1  # the least that `LLM` draws; the reply leaves it out
    params = to_params(named | {"logprobs": logprobs, "prompt_logprobs": logprobs if echo else None})
    spelled: list[Prompt] = [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in prompts]
    return Order(spelled, params, TextReply(tokenizer, echo, only_echo))


def _prompts(given: str | list[Any]) -> list[Any]:
    prompts = [given] if isinstance(given, str) or _are_tokens(given) else given
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise bad("prompt", f"may hold from 1 to {MOST_PROMPTS} prompts, but has {len(prompts):,}.")
    # Never a dict of the client's, in which `LLM` would look for images.
    if not all(isinstance(prompt, str) or _are_tokens(prompt) for prompt in prompts):
        raise bad("prompt", "must be a string, an array of token ids, or an array of either.")
    return prompts


def _are_tokens(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(type(token) is int for token in given)
