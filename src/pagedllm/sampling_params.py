"""How `LLM` chooses tokens, and when it stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from pagedllm.checks import is_integer, is_number, require, require_integer, require_salt

_MOST_ANSWERS = 100_000
_MOST_STOPS = _LONGEST_STOP = 10_000


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one.

    Attributes:
        json: A JSON schema, as a dict or as text, or a Pydantic class.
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
        schema = isinstance(self.json, Mapping | str | None) or hasattr(self.json, "model_json_schema")
        require(schema, "json", "a JSON schema or a Pydantic class", self.json)
        require(isinstance(self.regex, str | None), "regex", "a string", self.regex)
        require(isinstance(self.grammar, str | None), "grammar", "a string", self.grammar)
        if (choice := self.choice) is not None:
            texts = isinstance(choice, list | tuple) and all(isinstance(text, str) for text in choice)
            require(texts and len(choice) > 0, "choice", "a list of one or more strings", choice)


@dataclass(kw_only=True)
class SamplingParams:
    """The settings of one prompt, with vLLM's names, defaults and meanings.

    Attributes:
        n: How many answers to draw.
        temperature: 0 is greedy.
        top_p: Keep the likeliest tokens that together have this probability.
        top_k: Keep this many tokens; 0 or -1 keeps all.
        min_p: Keep tokens that have this share of the likeliest one's probability.
        presence_penalty: Subtracted from the logit of each token that the answer holds.
        frequency_penalty: Subtracted once for each time that the answer holds the token.
        repetition_penalty: Divides the logit (multiplies a negative one) of each token in prompt or answer.
        max_tokens: The longest answer; `None` runs to `max_model_len`.
        min_tokens: Nothing but `max_tokens` ends the answer sooner.
        stop: Strings that end the answer, and are left out of its text.
        stop_token_ids: Tokens that end the answer, beside the model's own end tokens.
        ignore_eos: Go on past the model's own end tokens.
        seed: Gives the same draws whatever shares the batch. Without it, torch's generator gives one.
        logprobs: Report the log-probability of each new token, and of this many likeliest ones.
        prompt_logprobs: The same for the prompt's tokens.
        structured_outputs: The form that the answer must have: a `StructuredOutputsParams`, a dict of its
            fields, or a Pydantic class.
        cache_salt: A tenant's secret. Only prompts with the same one reuse each other's cached prefixes.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: Any = None
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_integer("n", self.n, 1)
        require(self.n <= _MOST_ANSWERS, "n", f"at most {_MOST_ANSWERS:,}", self.n)
        require_salt(self.cache_salt)
        require_integer("top_k", self.top_k, -1)
        require_integer("max_tokens", self.max_tokens, 1, optional=True)
        require_integer("min_tokens", self.min_tokens, 0)
        require_integer("logprobs", self.logprobs, 0, optional=True)
        require_integer("prompt_logprobs", self.prompt_logprobs, 0, optional=True)
        require(self.seed is None or is_integer(self.seed), "seed", "an integer", self.seed)
        require(isinstance(self.ignore_eos, bool), "ignore_eos", "True or False", self.ignore_eos)
        if self.max_tokens is not None:
            expected = f"at most max_tokens ({self.max_tokens})"
            require(self.min_tokens <= self.max_tokens, "min_tokens", expected, self.min_tokens)

        for name, holds, expected in (
            ("temperature", lambda value: value >= 0, "a number of at least 0"),
            ("top_p", lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("min_p", lambda value: 0 <= value <= 1, "from 0 to 1"),
            ("presence_penalty", lambda value: abs(value) <= 2, "from -2 to 2"),
            ("frequency_penalty", lambda value: abs(value) <= 2, "from -2 to 2"),
            ("repetition_penalty", lambda value: value > 0, "a number above 0"),
        ):
            value = getattr(self, name)
            require(is_number(value) and holds(value), name, expected, value)

        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        texts = isinstance(stop, list | tuple | set) and all(isinstance(text, str) and text for text in stop)
        require(texts, "stop", "a string or a list of strings, none of them empty", self.stop)
        require(len(stop) <= _MOST_STOPS, "The number of stop strings", f"at most {_MOST_STOPS:,}", len(stop))
        longest = max(map(len, stop), default=0)
        require(longest <= _LONGEST_STOP, "A stop string's length", f"at most {_LONGEST_STOP:,}", longest)
        self.stop = list(stop)
        ids = [] if self.stop_token_ids is None else self.stop_token_ids
        require(
            isinstance(ids, list | tuple | set) and all(map(is_integer, ids)),
            "stop_token_ids",
            "a list of integers",
            ids,
        )
        self.stop_token_ids = list(ids)
        self.structured_outputs = _structure(self.structured_outputs)


def _structure(given: Any) -> StructuredOutputsParams | None:
    if isinstance(given, StructuredOutputsParams | None):
        return given
    if hasattr(given, "model_json_schema"):
        return StructuredOutputsParams(json=given)
    known = isinstance(given, Mapping) and given.keys() <= {each.name for each in fields(StructuredOutputsParams)}
    require(known, "structured_outputs", "like StructuredOutputsParams(json=schema), or a Pydantic class", given)
    return StructuredOutputsParams(**given)
