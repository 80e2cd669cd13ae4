"""One sequence on its way through the engine."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pagedllm.errors import EngineError
from pagedllm.step import NO_TOKEN, Draw, Sampling, Scoring, TokenLogprobs


class Update(NamedTuple):
    """News of a request. A caller reads no further than `generated`, since the engine has moved on."""

    request: Request
    generated: int
    ended: bool


@dataclass(eq=False, slots=True)
class Request:
    """From `submit` on, only the engine's thread writes to it, and it only appends to what callers read."""

    tokens: array[int]  # the prompt, then the answer
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # until then, stop tokens cannot be drawn
    stop_check: Callable[[int], bool] | None = None  # pagedllm's own code, given each new token
    penalised_prompt: array[int] | None = None  # what the repetition penalty sees, if not the prompt
    prompt_alternatives: int | None = None  # score the prompt, with this many alternatives a token
    salt: bytes = b""  # pages are shared only among requests with the same salt
    streams: bool = False  # report every token, not only the end
    listener: Callable[[Update], None] = lambda update: None

    prompt_length: int = field(init=False)
    logprobs: list[TokenLogprobs] = field(default_factory=list, init=False)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list, init=False)
    cached_tokens: int | None = field(default=None, init=False)  # None until it is first admitted
    finish_reason: str | None = field(default=None, init=False)
    error: BaseException | None = field(default=None, init=False)

    # computed <= planned <= len(tokens), and the two are equal unless a step of this request is in flight.
    computed: int = field(default=0, init=False)
    planned: int = field(default=0, init=False)
    pages: array[int] = field(default_factory=lambda: array("i"), init=False)
    page_keys: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_alternatives is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from other requests' pages: those whose logits nobody needs."""
        return len(self.prompt_logprobs) if self.scores_prompt else len(self.tokens) - 1

    def draw(self) -> Draw:
        number = self.generated
        banned = self.stop_tokens if number < self.min_tokens else None
        if not self.sampling.penalises:
            return Draw(self.sampling, self.seed, number, banned, None, None)
        prompt = self.tokens[: self.prompt_length] if self.penalised_prompt is None else self.penalised_prompt
        return Draw(self.sampling, self.seed, number, banned, prompt, self.tokens[self.prompt_length :])

    def scoring(self, start: int, end: int) -> Scoring | None:
        if not self.scores_prompt:
            return None
        return Scoring(self.tokens[start + 1 : end + 1], self.prompt_alternatives or 0)

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            self.fail(
                EngineError(
                    f"The model's logits for token {self.generated + 1} of an answer are NaN or infinite. "
                    "Its weights may have diverged; if it is in float16, try bfloat16 or float32."
                )
            )
            return
        self.tokens.append(token)
        if token in self.stop_tokens or (self.stop_check is not None and self.stop_check(token)):
            self.finish_reason = "stop"
        elif self.generated >= self.max_tokens:
            self.finish_reason = "length"

    def fail(self, error: BaseException) -> None:
        self.error, self.finish_reason = error, "error"

    def publish(self) -> None:
        ended = self.finish_reason is not None
        if ended or self.streams:
            self.listener(Update(self, self.generated, ended))
