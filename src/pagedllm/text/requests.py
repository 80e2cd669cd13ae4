"""From a prompt's `SamplingParams` to the engine's terms."""

import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pagedllm.engine.requests.biases import BAN, Biases, Tokens
from pagedllm.engine.requests.limits import Limits
from pagedllm.engine.requests.spec import Spec
from pagedllm.errors import InvalidRequestError, LimitError
from pagedllm.sampling_params import SamplingParams
from pagedllm.step import Sampling
from pagedllm.text.prompts import require_tokenizer
from pagedllm.text.settings import StockParams
from pagedllm.text.tokenizing import check_unicode

# By the id of a call's own copy of its params, so that its prompts share one tokenising of `bad_words`.
_made: dict[int, Biases] = {}


def check_settings(name: str, params: SamplingParams, tokenizer: Any, limits: Limits) -> None:
    """What can be checked only against the model. As on stock, a suppressed token need not exist."""
    for setting, tokens in (
        ("stop_token_ids", params.stop_token_ids or ()),
        ("allowed_token_ids", params.allowed_token_ids or ()),
        ("logit_bias", list(params.logit_bias or ())),
        ("sequence_bias", list(chain.from_iterable(params.sequence_bias or ()))),
        ("bad_words_ids", list(chain.from_iterable(params.bad_words_ids or ()))),
    ):
        limits.check_tokens(f"{setting} of {name}", tokens)
    if params.stop:
        require_tokenizer(tokenizer, "stop")
    if params.bad_words:
        require_tokenizer(tokenizer, "bad_words")


def alternatives(asked: int | None, vocab_size: int) -> int | None:
    """For `logprobs` or `prompt_logprobs`."""
    return None if asked is None else vocab_size if asked == -1 else min(asked, vocab_size)


def make_spec(
    length: int, params: SamplingParams, tokenizer: Any, max_tokens: int, stop_tokens: frozenset[int], vocab_size: int
) -> Spec:
    """For a prompt of that `length`. `params` belong to one call, and do not change between its requests."""
    min_tokens, min_p_first = params.min_tokens, True
    if isinstance(params, StockParams):
        min_tokens, min_p_first = max(min_tokens, params.min_length - length), params.min_p_first
        if params.max_length is not None and (max_tokens := min(max_tokens, params.max_length - length)) < 1:
            raise LimitError(
                f"A prompt has {length:,} tokens, but the generation_config's max_length is "
                f"{params.max_length:,}, and that includes the answer. Shorten it or pass SamplingParams."
            )
    sampling = Sampling(
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        min_p_first=min_p_first,
        typical_p=params.typical_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logprobs=alternatives(params.logprobs, vocab_size),
    )
    biases = _biases(params, tokenizer, stop_tokens)
    return Spec(max_tokens, sampling, 0, stop_tokens, min_tokens, biases=biases)


def _biases(params: SamplingParams, tokenizer: Any, stop_tokens: frozenset[int]) -> Biases | None:
    if (made := _made.get(id(params))) is not None:
        return made
    sequences = [
        *(((token,), bias) for token, bias in (params.logit_bias or {}).items()),
        *(params.sequence_bias or {}).items(),
        *(((token,), BAN) for token in params.suppress_tokens or ()),
        # Stock never takes an end token for a bad word.
        *((tuple(ids), BAN) for ids in params.bad_words_ids or () if len(ids) > 1 or ids[0] not in stop_tokens),
    ]
    words = [tokens for word in params.bad_words or () for tokens in _spellings(word, tokenizer)]
    allowed, first_bans, ngram = params.allowed_token_ids, params.begin_suppress_tokens, params.no_repeat_ngram_size
    if not (sequences or words or allowed or first_bans or ngram):
        return None
    made = _made[id(params)] = Biases(sequences, words, allowed, first_bans or (), ngram)
    weakref.finalize(params, _made.pop, id(params))
    return made


def _spellings(word: str, tokenizer: Any) -> Iterator[Tokens]:
    """A word has other tokens after a space than at the start of a line."""
    check_unicode("A word of bad_words", word)
    bare = word.lstrip(" ") or word
    for text in dict.fromkeys((word, bare, f" {bare}")):
        if not (tokens := tokenizer.encode(text, add_special_tokens=False)):
            raise InvalidRequestError(f"The tokenizer has no tokens for {word!r} in bad_words. Leave it out.")
        yield tuple(tokens)
