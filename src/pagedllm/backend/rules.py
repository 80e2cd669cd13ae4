"""Stock's prepared processors and criteria, in the engine's terms."""

from dataclasses import dataclass, replace
from typing import Any

import transformers

from pagedllm.step import Sampling

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


@dataclass
class Rules:
    sampling: Sampling
    max_tokens: int = 0
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: Any = None  # stock's criterion
    unpenalised: Any = None  # leading columns that the repetition penalty skips: one count, or one a row


def translate(processors: list[Any], criteria: list[Any], do_sample: bool, columns: int) -> Rules | None:
    """The rules, if the engine has them all. They must be those that stock built from a config, in its order.

    Lengths count from `columns`, the width of the padded batch, as stock's do.
    """
    rules = Rules(Sampling(temperature=1.0 if do_sample else 0.0))
    for item in (*processors, *criteria):
        kind = type(item)
        if kind in _WARPERS:
            rules.sampling = replace(rules.sampling, **{_WARPERS[kind]: getattr(item, _WARPERS[kind])})
        elif kind is transformers.RepetitionPenaltyLogitsProcessor:
            rules.sampling = replace(rules.sampling, repetition_penalty=item.penalty)
            rules.unpenalised = item.prompt_ignore_length
        elif kind is transformers.MinLengthLogitsProcessor:
            rules.min_tokens = max(rules.min_tokens, item.min_length - columns)
        elif kind is transformers.MinNewTokensLengthLogitsProcessor:
            rules.min_tokens = max(rules.min_tokens, item.min_new_tokens)
        elif kind is transformers.MaxLengthCriteria:
            rules.max_tokens = item.max_length - columns
        elif kind is transformers.EosTokenCriteria:
            rules.stop_tokens = frozenset(item.eos_token_id.flatten().tolist())
        elif kind is transformers.StopStringCriteria:
            rules.stop_strings = item
        elif kind is not transformers.LogitNormalization:  # which changes only scores, and none are returned
            return None
    # Without an end token, stock does not pad a row that has stopped, but goes on with it.
    return None if rules.stop_strings is not None and not rules.stop_tokens else rules
