"""One sequence on its way through the engine."""

from __future__ import annotations

import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pagedllm.engine.biases import Biases
from pagedllm.engine.capacity import UNBOUNDED
from pagedllm.errors import EngineError, InvalidRequestError
from pagedllm.step import NO_TOKEN, Chunk, Marks, Sampling, Scoring, StepResult, TokenLogprobs

_NONE = array("i")


class Update(NamedTuple):
    """News of a request. A caller reads no further than `generated`, since the engine has moved on."""

    request: Request
    generated: int
    ended: bool


class Constraint(Protocol):
    """Says which tokens an answer may go on with. It is pagedllm's own code, and runs on the engine's thread."""

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is complete. Raises `InvalidRequestError` if it never can be."""


@dataclass(eq=False, slots=True)
class Extension:
    """What makes a request one step of a caller's own decoding loop.

    It draws nothing. It ends when its tokens are computed, and is then *parked*: it keeps its pages, for as
    long as the pool can spare them, so that the requests of the caller's next step can start from them.
    """

    keep: int  # the last positions whose logits the caller wants
    parent: Request | None = None  # a parked request, until this one is admitted
    inherited: int = 0  # how many of the first tokens are the parent's
    heirs: int = 0  # requests that have yet to start from this one; the last one frees its pages
    logits: list[Any] = field(default_factory=list)  # a tensor for each chunk that had any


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
    biases: Biases | None = None
    padded_prompt: array[int] | None = None  # what the biases see, if not the prompt
    prompt_alternatives: int | None = None  # score the prompt, with this many alternatives a token
    salt: bytes = b""  # pages are shared only among requests with the same salt
    constraint: Constraint | None = None
    extension: Extension | None = None
    positions: array[int] | None = None  # one for each token, if they do not count from zero
    embeddings: Any = None  # a tensor that stands in for the first tokens
    # The length that stock's first forward pass would have had, for RoPE that depends on it. By default, the prompt's.
    first_pass: int = 0
    streams: bool = False  # report every token, not only the end
    listener: Callable[[Update], None] = lambda update: None

    call: int = field(default=0, init=False)  # the same for requests that were submitted together
    created_at: float = field(default=0.0, init=False)
    first_token_at: float | None = field(default=None, init=False)
    was_evicted: bool = field(default=False, init=False)  # since it last ran, for want of pages
    prompt_length: int = field(init=False)
    logprobs: list[TokenLogprobs] = field(default_factory=list, init=False)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list, init=False)
    cached_tokens: int | None = field(default=None, init=False)  # None until it is first admitted
    finish_reason: str | None = field(default=None, init=False)
    error: BaseException | None = field(default=None, init=False)

    # The two are equal unless a step of this request is in flight. `planned` passes the tokens that are known
    # only by a draft, or by a token that is still on the device.
    computed: int = field(default=0, init=False)
    planned: int = field(default=0, init=False)
    pages: array[int] = field(default_factory=lambda: array("i"), init=False)
    page_keys: list[bytes] = field(default_factory=list, init=False)
    seat: int = field(default=-1, init=False)
    # Only the pages of so many first tokens may be cached. See `weight_guard.py`.
    keeps: int = field(default=UNBOUNDED, init=False)
    restart_at: int = field(default=UNBOUNDED, init=False)  # before it computes this position, it starts again
    # While `planned` and `computed` are below these, a step is planned and recorded with no further checks.
    coasts_until: int = field(default=0, init=False)
    quiet_until: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.created_at = time.perf_counter()
        self.first_pass = self.first_pass or self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def continues(self) -> bool:
        """Whether it is to start from a parked request."""
        return self.extension is not None and self.extension.parent is not None

    @property
    def in_flight(self) -> bool:
        return self.planned > self.computed

    @property
    def last_position(self) -> int:
        """That of the last token before it ends or starts again, which is drawn but not computed."""
        return min(self.prompt_length + self.max_tokens - 1, self.restart_at)

    @property
    def draws_plainly(self) -> bool:
        """Whether its next draws need nothing but what its seat holds, not even the token before."""
        reads_tokens = self.biases is not None and self.biases.reads_tokens
        return self.extension is None and self.constraint is None and not reads_tokens

    @property
    def is_biased(self) -> bool:
        return self.biases is not None and self.biases.has_marks

    @property
    def draft_room(self) -> int:
        """How many tokens may be guessed after its last."""
        decoding = self.generated and self.planned >= len(self.tokens) - 1 and self.finish_reason is None
        guessable = decoding and self.draws_plainly and self.sampling.logprobs is None
        return max(0, self.last_position - len(self.tokens)) if guessable else 0

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_alternatives is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from other requests' pages: those whose logits nobody needs."""
        if self.scores_prompt:
            return len(self.prompt_logprobs)
        return len(self.tokens) - (1 if self.extension is None else self.extension.keep)

    @property
    def next_chunk_limit(self) -> int:
        """The most tokens that the next chunk can have. One is all embeddings or all tokens."""
        embedded = 0 if self.embeddings is None else len(self.embeddings)
        return max(0, (embedded if self.planned < embedded else len(self.tokens)) - self.planned)

    def plan_chunk(self, count: int, draft: array[int] = _NONE) -> Chunk:
        start, end = self.planned, self.planned + count
        self.planned = end + len(draft)
        draws = end == len(self.tokens) and self.extension is None
        embedded = self.embeddings is not None and start < len(self.embeddings)
        return Chunk(
            self.seat,
            start,
            self.tokens[start:end] + draft,
            len(draft) + 1 if draws else 0,
            self._scoring(start, end),
            0 if self.extension is None else max(0, min(count, end - self.reusable_tokens)),
            None if self.positions is None else self.positions[start:end],
            self.embeddings[start:end] if embedded else None,
            self.constraint.allowed() if draws and self.constraint is not None else None,
            self._banned() if draws else (),
        )

    def record(self, chunk: Chunk, index: int, result: StepResult) -> bool:
        """Take this request's part of `result`. Returns whether there is news for its caller."""
        self.computed += len(chunk.tokens)
        if self.finish_reason is not None:
            return False
        if chunk.scoring is not None:
            # After a preemption, positions that were scored before come round again.
            self.prompt_logprobs[chunk.start :] = result.prompt_logprobs[index]
        if self.extension is not None and chunk.keep:
            if chunk.start <= self.reusable_tokens:
                self.extension.logits.clear()
            self.extension.logits.append(result.logits[index])
            if self.computed == len(self.tokens):
                self.finish_reason = "parked"
                return True
        if not chunk.draws:
            return False
        if index in result.logprobs:
            self.logprobs.append(result.logprobs[index])
        draft = chunk.tokens[len(chunk.tokens) - chunk.draws + 1 :]
        for guessed, token in enumerate(result.tokens[index]):
            self.append(token)
            # The next draw followed the guess, so it counts only if the guess was this very token.
            if guessed < len(draft) and (token != draft[guessed] or self.finish_reason is not None):
                self.planned = self.computed = self.computed - len(draft) + guessed
                break
        return True

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            self.fail(self._no_token())
            return
        self.tokens.append(token)
        try:
            complete = self.constraint is not None and self.constraint.advance(token)
        except InvalidRequestError as error:
            self.fail(error)
            return
        if complete or token in self.stop_tokens or (self.stop_check is not None and self.stop_check(token)):
            self.finish_reason = "stop"
        elif self.generated >= self.max_tokens:
            self.finish_reason = "length"

    def identity(self) -> object:
        """Equal for requests that ranks have made from the same call."""
        return zlib.crc32(self.tokens), self.max_tokens, self.min_tokens, self.sampling, self.stop_tokens, self.biases

    def fail(self, error: BaseException) -> None:
        self.error, self.finish_reason = error, "error"

    def publish(self) -> None:
        if ended := self.finish_reason is not None:
            # The caller of a huge batch holds each request until the last has ended.
            self.page_keys, self.constraint, self.stop_check = [], None, None
        if ended or self.streams:
            self.listener(Update(self, self.generated, ended))

    def marks(self) -> Marks | None:
        """`None` if nothing is penalised, biased or banned."""
        if self.sampling.penalises:
            marks = Marks(*self._parts(self.penalised_prompt), self.stop_tokens)
        elif self.is_biased or (self.stop_tokens and self.min_tokens):
            marks = Marks(_NONE, _NONE, self.stop_tokens)
        else:
            return None
        if (biases := self.biases) is None or not biases.has_marks:
            return marks
        return marks._replace(biases=biases.by_token(*self._parts(self.padded_prompt)), other_bias=biases.others)

    def outdates_marks(self, chunk: Chunk) -> bool:
        """Whether they have changed with the result of `chunk`, by more than the runner adds itself."""
        if chunk.draws and self.biases is not None and self.biases.marks_change:
            return True
        return chunk.draws > 1 and self.sampling.penalises

    def _parts(self, prompt: array[int] | None) -> tuple[array[int], array[int]]:
        """`prompt`, or else its own, and the answer."""
        return self.tokens[: self.prompt_length] if prompt is None else prompt, self.tokens[self.prompt_length :]

    def _banned(self) -> Sequence[int]:
        return () if self.biases is None else self.biases.banned(*self._parts(self.padded_prompt))

    def _no_token(self) -> Exception:
        place = f"token {self.generated + 1} of an answer"
        if self.biases is not None:
            return InvalidRequestError(
                f"Nothing is left to draw for {place}. Loosen the settings that ban tokens, such as allowed_token_ids, "
                "bad_words and no_repeat_ngram_size. If they cannot ban all, the model's logits are NaN or infinite."
            )
        return EngineError(
            f"The model's logits for {place} are NaN or infinite. "
            "Its weights may have diverged; if it is in float16, try bfloat16 or float32."
        )

    def _scoring(self, start: int, end: int) -> Scoring | None:
        # While the chunk before is in flight, the prompt seems unscored though only its last token may be left.
        targets = self.tokens[start + 1 : min(end + 1, self.prompt_length)] if self.scores_prompt else None
        return Scoring(targets, self.prompt_alternatives or 0) if targets else None
