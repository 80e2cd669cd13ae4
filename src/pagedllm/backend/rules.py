"""Stock's prepared processors and criteria, in the engine's terms."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import transformers

from pagedllm.engine.requests.biases import BAN, Biases, Tokens
from pagedllm.errors import InvalidRequestError
from pagedllm.sampling_params import LARGEST_BIAS
from pagedllm.step import Sampling

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_BIASES = (transformers.SequenceBiasLogitsProcessor, transformers.NoBadWordsLogitsProcessor)


@dataclass
class Rules:
    sampling: Sampling
    max_tokens: int = 0
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: Any = None  # stock's criterion
    unpenalised: Any = None  # leading columns that the repetition penalty skips: one count, or one a row
    biases: Biases | None = None
    deadline: float | None = None  # by `time.time`
    biased_tokens: list[int] = field(default_factory=list)  # stock fails unless the model has them all


def translate(processors: list[Any], criteria: list[Any], do_sample: bool, columns: int) -> Rules | None:
    """The rules, if the engine has them all. They must be those that stock built from a config, in its order.

    Lengths count from `columns`, the width of the padded batch, as stock's do.
    """
    rules = Rules(Sampling(temperature=1.0 if do_sample else 0.0))
    sequences: list[tuple[Tokens, float]] = []
    first_bans, ngram = [], 0
    for item in (*processors, *criteria):
        kind = type(item)
        if kind in _WARPERS:
            rules.sampling = replace(rules.sampling, **{_WARPERS[kind]: getattr(item, _WARPERS[kind])})
        elif kind is transformers.TypicalLogitsWarper:
            rules.sampling = replace(rules.sampling, typical_p=item.mass)
        elif kind in _BIASES and all(bias == BAN or abs(bias) <= LARGEST_BIAS for bias in item.sequence_bias.values()):
            sequences += item.sequence_bias.items()
            rules.biased_tokens += chain.from_iterable(item.sequence_bias)
        elif kind is transformers.SuppressTokensLogitsProcessor:
            sequences += [((token,), BAN) for token in item.suppress_tokens.tolist()]
        elif kind is transformers.SuppressTokensAtBeginLogitsProcessor and item.begin_index == columns:
            first_bans = item.begin_suppress_tokens.tolist()
        elif kind is transformers.NoRepeatNGramLogitsProcessor:
            ngram = item.ngram_size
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
        elif kind is transformers.MaxTimeCriteria:
            rules.deadline = item.initial_timestamp + item.max_time
        elif kind is not transformers.LogitNormalization:  # which changes the scores, but not what is drawn
            return None
    if sequences or first_bans or ngram:
        try:
            rules.biases = Biases(sequences, first_bans=first_bans, ngram=ngram)
        except InvalidRequestError:  # more different values than the sampler has room for
            return None
    # Without an end token, stock does not pad a row that has stopped, but goes on with it.
    return None if rules.stop_strings is not None and not rules.stop_tokens else rules
