"""From a prompt's `SamplingParams` to the engine's terms."""

from array import array
from collections.abc import Sequence
from typing import Any

from pagedllm.engine.limits import Limits
from pagedllm.engine.request import Request
from pagedllm.sampling_params import SamplingParams
from pagedllm.step import Sampling
from pagedllm.text.prompts import require_tokenizer


def check_settings(name: str, params: SamplingParams, tokenizer: Any, limits: Limits) -> None:
    """What can be checked only against the model."""
    limits.check_tokens(f"stop_token_ids of {name}", params.stop_token_ids or ())
    if params.stop:
        require_tokenizer(tokenizer, "stop")


def make_request(
    tokens: Sequence[int], params: SamplingParams, tokenizer: Any, max_tokens: int, stop_tokens: frozenset[int]
) -> Request:
    sampling = Sampling(
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        min_p_first=True,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logprobs=params.logprobs,
    )
    return Request(array("i", tokens), max_tokens, sampling, stop_tokens=stop_tokens, min_tokens=params.min_tokens)
