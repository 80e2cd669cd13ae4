"""How `LLM` chooses tokens, and when it stops."""

from collections.abc import Sequence
from dataclasses import dataclass

from pagedllm.checks import is_integer, is_number, require, require_integer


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

    def __post_init__(self) -> None:
        require_integer("n", self.n, 1)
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
        self.stop = list(stop)
        ids = [] if self.stop_token_ids is None else self.stop_token_ids
        require(
            isinstance(ids, list | tuple | set) and all(map(is_integer, ids)),
            "stop_token_ids",
            "a list of integers",
            ids,
        )
        self.stop_token_ids = list(ids)
