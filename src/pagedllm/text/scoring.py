"""How likely a continuation is after a context: one request, which draws nothing."""

import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Spec, Wants
from pagedllm.errors import EngineError, InvalidRequestError
from pagedllm.outputs import Likelihood
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.job import Setting
from pagedllm.text.prompts import Encoded, encode_prompt, encode_text, is_conversation

Continuation = str | Mapping[str, Any]


def is_one(prompts: Any) -> bool:
    """Whether this is one prompt or conversation, and not several."""
    if is_conversation(prompts):
        return any("role" in message for message in prompts[:1])
    return isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)


class ScoringJob:
    def __init__(
        self, setting: Setting, name: str, context: Encoded, params: SamplingParams, continuation: Continuation
    ) -> None:
        """Raises `InvalidRequestError` for what could never run."""
        before, self._scored = _joined(setting, name, context, continuation)
        if not self._scored:
            raise InvalidRequestError(f"The continuation of {name} adds no token to its context.")
        tokens = (before or _start(setting.tokenizer, name)) + self._scored
        setting.limits.check_prompt(f"{name} with its continuation", tokens)
        setting.limits.check_fits(name, len(tokens), 1)
        wants = Wants(alternatives=0, scored_from=len(tokens) - len(self._scored))
        self.requests = [Request(array("i", tokens), Spec(0, source=setting.source(context, params), wants=wants))]

    def output(self) -> Likelihood:
        found = self.requests[0].found.prompt_logprobs
        logprobs, ranks = zip(*(each[token] for token, each in zip(self._scored, found, strict=True)), strict=True)
        if math.isnan(total := sum(logprobs)):
            raise EngineError("The model's logits are NaN. If it is in float16, try bfloat16 or float32.")
        return Likelihood(total, max(ranks) == 1)


def _joined(setting: Setting, name: str, context: Encoded, continuation: Continuation) -> tuple[list[int], list[int]]:
    """The tokens that are given, and those that are scored.

    Two texts are tokenised as one, since that is how the model has seen text. A token that spans both is scored.
    """
    tokenizer, name = setting.tokenizer, f"the continuation of {name}"
    if isinstance(continuation, Mapping) and continuation.keys() == {"prompt_token_ids"}:
        return context.tokens, encode_prompt(tokenizer, name, continuation).tokens
    if not isinstance(continuation, str):
        kind = type(continuation).__name__
        raise InvalidRequestError(f'{name} must be a string or {{"prompt_token_ids": [...]}}, but is a {kind}.')
    setting.limits.check_text(name, continuation)
    text = context.text or ""
    # After a conversation it is a message, and a control token that a message spells is text.
    plain = () if context.form is None else range(len(text), len(text) + len(continuation))
    alone, whole = encode_text(tokenizer, name, text), encode_text(tokenizer, name, text + continuation, plain)
    common = next((n for n, token in enumerate(alone) if whole[n : n + 1] != [token]), len(alone))
    kept = len(context.tokens) - len(alone) + common
    if context.tokens[kept:] != alone[common:]:  # the context's tokens do not end as its text does
        return context.tokens, encode_text(tokenizer, name, continuation, plain and range(len(continuation)))
    return context.tokens[:kept], whole[common:]


def _start(tokenizer: Any, name: str) -> list[int]:
    """The first token has to follow something."""
    for token in (getattr(tokenizer, "bos_token_id", None), getattr(tokenizer, "eos_token_id", None)):
        if token is not None:
            return [token]
    raise InvalidRequestError(f"{name} is empty, and the tokenizer has no token that begins or ends a text.")
