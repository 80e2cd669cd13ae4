"""How `LLM` chooses tokens, and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from pagedllm.checks import is_integer, is_number, require, require_flag, require_integer, require_salt
from pagedllm.vllm_names import BEAM_SEARCH, SAMPLING, STRUCTURE, also_takes

_MOST_ANSWERS = 100_000
_MOST_BEAMS, _LARGEST_LENGTH_PENALTY = 1000, 20
_MOST_STOPS = _LONGEST_STOP = 10_000
_MOST_SEQUENCES, _LONGEST_SEQUENCE = 100_000, 1000
_MOST_TOKENS = 10_000_000  # far more than any vocabulary
_LARGEST_FACTOR = 1e30  # the sampler divides by these in fp32
LARGEST_BIAS = 1e30  # sums of these stay finite in fp32
_FLAGS = (
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)


@also_takes(STRUCTURE)
@dataclass(frozen=True)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one.

    Attributes:
        json: A JSON schema, as a dict or as text, or a class: a Pydantic model, a TypedDict or a dataclass.
        regex: A regular expression that the whole answer matches.
        choice: Strings, of which the answer is one.
        grammar: A grammar in Lark's or GBNF's notation.
        json_object: Any JSON object.
    """

    json: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        require(len(given) == 1, "structured_outputs", "one of json, regex, choice, grammar and json_object", given)
        schema = isinstance(self.json, Mapping | str | None) or _is_class(self.json)
        require(schema, "json", "a JSON schema or a class", self.json)
        require(isinstance(self.json_object, bool | None), "json_object", "True or False", self.json_object)
        require(isinstance(self.regex, str | None), "regex", "a string", self.regex)
        require(isinstance(self.grammar, str | None), "grammar", "a string", self.grammar)
        if (choice := self.choice) is not None:
            texts = isinstance(choice, list | tuple) and all(isinstance(text, str) for text in choice)
            require(texts and len(choice) > 0, "choice", "a list of one or more strings", choice)


@also_takes(SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """The settings of one prompt, with vLLM's names, defaults and meanings.

    Attributes:
        n: How many answers to draw.
        temperature: 0 is greedy.
        top_p: Keep the likeliest tokens that together have this probability.
        top_k: Keep this many tokens; 0 or -1 keeps all.
        min_p: Keep tokens that have this share of the likeliest one's probability.
        typical_p: Keep the tokens whose surprise is nearest to the entropy, up to this probability.
        presence_penalty: Subtracted from the logit of each token that the answer holds.
        frequency_penalty: Subtracted once for each time that the answer holds the token.
        repetition_penalty: Divides the logit (multiplies a negative one) of each token in prompt or answer.
        logit_bias: Added to these tokens' logits, before the penalties.
        sequence_bias: The same for the last token of each sequence, where the others come just before it.
        allowed_token_ids: No other token is drawn.
        bad_words: The answer never holds the tokens that spell one of these, with a space before it or without.
        bad_words_ids: Sequences of tokens that the answer never completes. They may begin in the prompt.
        suppress_tokens: These are never drawn.
        begin_suppress_tokens: The answer does not begin with one of these.
        no_repeat_ngram_size: The answer repeats no run of so many tokens, of its own or of the prompt.
        max_tokens: The longest answer; `None` runs to `max_model_len`.
        min_tokens: Nothing but `max_tokens` ends the answer sooner.
        stop: Strings that end the answer, and are left out of its text.
        stop_token_ids: Tokens that end the answer, beside the model's own end tokens.
        ignore_eos: Go on past the model's own end tokens.
        seed: Gives the same draws whatever shares the batch. With `None` or -1, each call draws one.
        logprobs: Report the log-probability of each new token, and of this many likeliest ones; -1 is all.
        prompt_logprobs: The same for the prompt's tokens.
        detokenize: Without it the answer has tokens, but no text.
        skip_special_tokens: Leave them out of the text.
        spaces_between_special_tokens: Where they are kept, leave any space that the tokenizer puts between two.
        include_stop_str_in_output: Keep the stop string or the token that ended the answer in its text.
        structured_outputs: The form that the answer must have: a `StructuredOutputsParams`, a dict of its
            fields, or a class.
        cache_salt: A tenant's secret. Only prompts with the same one reuse each other's cached prefixes.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    sequence_bias: Any = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    no_repeat_ngram_size: int = 0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_integer("n", self.n, 1)
        require(self.n <= _MOST_ANSWERS, "n", f"at most {_MOST_ANSWERS:,}", self.n)
        require_salt(self.cache_salt)
        require_integer("top_k", self.top_k, -1)
        require_integer("max_tokens", self.max_tokens, 1, optional=True)
        require_integer("min_tokens", self.min_tokens, 0)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is True:
                setattr(self, name, 1)
            require_integer(name, getattr(self, name), -1, optional=True)
        require(self.seed is None or is_integer(self.seed), "seed", "an integer", self.seed)
        self.seed = None if self.seed == -1 else self.seed
        for name in _FLAGS:
            require_flag(name, getattr(self, name))
        if self.max_tokens is not None:
            expected = f"at most max_tokens ({self.max_tokens})"
            require(self.min_tokens <= self.max_tokens, "min_tokens", expected, self.min_tokens)

        for name, holds, expected in (
            ("temperature", lambda value: 0 <= value <= _LARGEST_FACTOR, "from 0 to 1e30"),
            ("top_p", lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("typical_p", lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("min_p", lambda value: 0 <= value <= 1, "from 0 to 1"),
            ("presence_penalty", lambda value: abs(value) <= 2, "from -2 to 2"),
            ("frequency_penalty", lambda value: abs(value) <= 2, "from -2 to 2"),
            ("repetition_penalty", lambda value: 1 / _LARGEST_FACTOR <= value <= _LARGEST_FACTOR, "from 1e-30 to 1e30"),
        ):
            value = getattr(self, name)
            require(is_number(value) and holds(value), name, expected, value)

        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        texts = isinstance(stop, list | tuple | set) and all(isinstance(text, str) and text for text in stop)
        require(texts, "stop", "a string or a list of strings, none of them empty", self.stop)
        require(len(stop) <= _MOST_STOPS, "The number of stop strings", f"at most {_MOST_STOPS:,}", len(stop))
        longest = max(map(len, stop), default=0)
        require(longest <= _LONGEST_STOP, "A stop string's length", f"at most {_LONGEST_STOP:,}", longest)
        require(self.detokenize or not stop, "detokenize", "True, since stop strings are found in the text", False)
        self.stop = list(stop)
        self.stop_token_ids = [] if self.stop_token_ids is None else _tokens("stop_token_ids", self.stop_token_ids)
        self.structured_outputs = _structure(self.structured_outputs)

        require_integer("no_repeat_ngram_size", size := self.no_repeat_ngram_size, 0)
        require(size <= _LONGEST_SEQUENCE, "no_repeat_ngram_size", f"at most {_LONGEST_SEQUENCE:,}", size)
        # Each is copied, so that a later change to the caller's list cannot reach a running request.
        for name, checked in (
            ("logit_bias", _logit_bias),
            ("sequence_bias", _sequence_bias),
            ("allowed_token_ids", _tokens),
            ("bad_words", _words),
            ("bad_words_ids", _sequences),
            ("suppress_tokens", _tokens),
            ("begin_suppress_tokens", _tokens),
        ):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, checked(name, given))
        require(self.allowed_token_ids != [], "allowed_token_ids", "one or more tokens, or None", [])

    @classmethod
    def from_optional(cls, **settings: Any) -> Self:
        """A setting that is `None` keeps its default, except for `max_tokens`."""
        return cls(**{name: value for name, value in settings.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A copy, which is checked again."""
        SAMPLING.sift(vars(self))  # a script may have assigned one of vLLM's
        return replace(self)


@also_takes(BEAM_SEARCH)
@dataclass
class BeamSearchParams:
    """The settings of `LLM.beam_search`, with vLLM's names, defaults and meanings.

    Attributes:
        beam_width: How many sequences go on at each step, and how many are returned.
        max_tokens: The longest answer.
        ignore_eos: Go on past the tokenizer's end token.
        length_penalty: A sequence's log-probability is divided by its length, with the prompt, to this power.
        skip_special_tokens: Leave them out of the text.
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    length_penalty: float = field(default=1.0, kw_only=True)
    skip_special_tokens: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        require_integer("beam_width", self.beam_width, 1)
        require(self.beam_width <= _MOST_BEAMS, "beam_width", f"at most {_MOST_BEAMS:,}", self.beam_width)
        require_integer("max_tokens", self.max_tokens, 1)
        require_flag("ignore_eos", self.ignore_eos)
        require_flag("skip_special_tokens", self.skip_special_tokens)
        power, most = self.length_penalty, _LARGEST_LENGTH_PENALTY
        require(is_number(power) and abs(power) <= most, "length_penalty", f"from -{most} to {most}", power)

    def clone(self) -> Self:
        """A copy, which is checked again."""
        BEAM_SEARCH.sift(vars(self))
        return replace(self)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | range)


def _tokens(name: str, given: Any) -> list[int]:
    holds = _is_list(given) and len(given) <= _MOST_TOKENS and all(map(is_integer, given))
    require(holds, name, "a list of integers", given)
    return list(map(int, given))


def _words(name: str, given: Any) -> list[str]:
    texts = _is_list(given) and all(isinstance(word, str) and word for word in given)
    require(texts, name, "a list of strings, none of them empty", given)
    _require_few(name, given)
    return list(given)


def _sequences(name: str, given: Any) -> list[list[int]]:
    lists = _is_list(given) and all(isinstance(tokens, list | tuple) and tokens for tokens in given)
    require(lists, name, "made of lists of token ids, none of them empty", given)
    _require_few(name, given)
    return [_tokens(f"Each sequence of {name}", tokens) for tokens in given]


def _require_few(name: str, items: Any) -> None:
    require(len(items) <= _MOST_SEQUENCES, f"The number of {name}", f"at most {_MOST_SEQUENCES:,}", len(items))
    longest = max(map(len, items), default=0)
    require(longest <= _LONGEST_SEQUENCE, f"The length of each of {name}", f"at most {_LONGEST_SEQUENCE:,}", longest)


def _bias(name: str, given: Any) -> float:
    holds = abs(given) <= LARGEST_BIAS if is_number(given) else isinstance(given, float) and given == -math.inf
    require(holds, name, "made of biases that are finite or -inf", given)
    return float(given)


def _logit_bias(name: str, given: Any) -> dict[int, float]:
    require(isinstance(given, Mapping), name, "a dict from token ids to numbers", given)
    # JSON's keys are strings, so OpenAI's are.
    tokens = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key for key in given]
    require(all(map(is_integer, tokens)), name, "a dict from token ids to numbers", given)
    return {int(token): _bias(name, bias) for token, bias in zip(tokens, given.values(), strict=True)}


def _sequence_bias(name: str, given: Any) -> dict[tuple[int, ...], float]:
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    holds = _is_list(pairs) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)
    require(holds, name, "like [[[5, 9], -2.0]], or a dict from tuples of token ids to numbers", given)
    sequences = _sequences(name, [tokens for tokens, _ in pairs])
    return {tuple(tokens): _bias(name, bias) for tokens, (_, bias) in zip(sequences, pairs, strict=True)}


def _is_class(given: Any) -> bool:
    return isinstance(given, type) or hasattr(given, "model_json_schema")


def _structure(given: Any) -> StructuredOutputsParams | None:
    if isinstance(given, StructuredOutputsParams | None):
        return given
    if _is_class(given):
        return StructuredOutputsParams(json=given)
    given = STRUCTURE.sift(given) if isinstance(given, Mapping) else given
    known = isinstance(given, Mapping) and given.keys() <= {each.name for each in fields(StructuredOutputsParams)}
    require(known, "structured_outputs", "like StructuredOutputsParams(json=schema), or a class", given)
    return StructuredOutputsParams(**given)
