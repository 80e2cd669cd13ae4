"""One sequence on its way through the engine: a frozen `Spec`, its `Progress` and a `Status`."""

from __future__ import annotations

import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pagedllm.engine.pages.capacity import KEPT_FOR_CROPS, UNBOUNDED
from pagedllm.engine.requests.findings import Findings
from pagedllm.engine.requests.progress import Progress, Status
from pagedllm.engine.requests.spec import Spec
from pagedllm.errors import EngineError, InvalidRequestError
from pagedllm.step import NO_TOKEN, Chunk, Marks, StepResult

_NONE = array("i")


class Update(NamedTuple):
    """News of a request. A caller reads no further than `generated`, since the engine has moved on."""

    request: Request
    generated: int
    ended: bool


@dataclass(eq=False, slots=True)
class Extension:
    """What makes a request one step of a caller's own decoding loop.

    When its tokens are computed, it is *parked*: it keeps its pages, for as long as the pool can spare them, so that
    the requests of the caller's next step can start from them.
    """

    parent: Request | None = None  # a parked request, until this one is admitted
    inherited: int = 0  # how many of the first tokens are the parent's
    heirs: int = 0  # requests that have yet to start from this one; the last one frees its pages


@dataclass(eq=False, slots=True)
class Request(Progress):
    """From `submit` on, only the engine's thread writes to it, and it only appends to what callers read."""

    tokens: array[int]  # the prompt, then the answer
    spec: Spec
    extension: Extension | None = None
    listener: Callable[[Update], None] = lambda update: None

    status: Status = field(default=Status.LIVE, init=False)
    error: BaseException | None = field(default=None, init=False)
    prompt_length: int = field(init=False)
    _found: Findings | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.created_at = time.perf_counter()
        self.first_pass = self.spec.source.first_pass or self.prompt_length
        if self.spec.source.carried is not None:
            self.keeps = 0

    @property
    def found(self) -> Findings:
        """Made on first use, since millions of requests may be waiting."""
        if self._found is None:
            self._found = Findings(self.spec.wants, self.prompt_length)
        return self._found

    @property
    def ended(self) -> bool:
        return self.status is not Status.LIVE

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def continues(self) -> bool:
        """Whether it is to start from a parked request."""
        return self.extension is not None and self.extension.parent is not None

    @property
    def last_position(self) -> int:
        """That of the last token before it ends or starts again, which is drawn but not computed."""
        return min(self.prompt_length + self.spec.max_tokens - 1, self.restart_at)

    @property
    def draws_plainly(self) -> bool:
        """Whether its next draws need nothing but what its seat holds, not even the token before."""
        spec = self.spec
        reads_tokens = spec.biases is not None and spec.biases.reads_tokens
        return spec.max_tokens > 0 and spec.constraint is None and not (reads_tokens or spec.wants.hidden)

    @property
    def is_watched(self) -> bool:
        """Whether there is more to do with each of its tokens than to append it."""
        spec = self.spec
        listened = spec.wants.stream or spec.wants.drawn_logits or spec.sampling.logprobs is not None
        return listened or spec.stop_check is not None

    @property
    def draft_room(self) -> int:
        """How many tokens may be guessed after its last."""
        decoding = self.generated and self.planned >= len(self.tokens) - 1 and self.status is Status.LIVE
        guessable = decoding and self.draws_plainly and self.spec.sampling.logprobs is None
        return max(0, self.last_position - len(self.tokens)) if guessable else 0

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from other requests' pages."""
        return self.found.first_needed(len(self.tokens))

    @property
    def kept_behind(self) -> int:
        """For how many tokens it keeps the pages that a window has passed."""
        return UNBOUNDED if self.spec.wants.past else 0 if self.extension is None else KEPT_FOR_CROPS

    def chunk_size(self, room: int) -> int:
        """Of its next chunk, in a step with so much `room`. It is more only where a span cannot be cut."""
        if (end := min(self.planned + room, len(self.tokens))) <= self.planned:
            return 0
        end = next((stop for stop in self.saves_at if self.planned < stop < end), end)
        return self.spec.source.columns.chunk_end(self.planned, end) - self.planned

    def plan_chunk(self, count: int, draft: array[int] = _NONE) -> Chunk:
        spec, columns, start, end = self.spec, self.spec.source.columns, self.planned, self.planned + count
        self.planned = end + len(draft)
        draws = end == len(self.tokens) and spec.max_tokens > 0
        return Chunk(
            self.seat,
            start,
            self.tokens[start:end] + draft,
            len(draft) + 1 if draws else 0,
            self.found.scoring(self.tokens, start, end),
            max(0, min(count, end - self.prompt_length + spec.wants.last_logits)) if spec.wants.last_logits else 0,
            columns.positions_of(start, self.planned),
            columns.inputs_of(start, end),
            columns.spans_of(start, end),
            spec.wants.hidden,
            spec.constraint.allowed() if draws and spec.constraint is not None else None,
            self._banned() if draws else (),
        )

    def record(self, chunk: Chunk, index: int, result: StepResult) -> bool:
        """Take this request's part of `result`. Returns whether there is news for its caller."""
        self.computed += len(chunk.tokens)
        if self.ended:
            return False
        self.found.take(chunk, index, result)
        if not self.spec.max_tokens and self.computed == len(self.tokens):
            self.status = Status.COMPLETE if self.extension is None else Status.PARKED
            return True
        if not chunk.draws:
            return False
        draft, before = chunk.tokens[len(chunk.tokens) - chunk.draws + 1 :], len(self.tokens)
        for guessed, token in enumerate(result.tokens[index]):
            self.append(token)
            # The next draw followed the guess, so it counts only if the guess was this very token.
            if guessed < len(draft) and (token != draft[guessed] or self.ended):
                self.planned = self.computed = self.computed - len(draft) + guessed
                break
        self.found.take_draws(chunk.seat, len(self.tokens) - before, result)
        return True

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            self.fail(self._no_token())
            return
        self.tokens.append(token)
        spec = self.spec
        try:
            complete = spec.constraint is not None and spec.constraint.advance(token)
        except InvalidRequestError as error:
            self.fail(error)
            return
        if complete or token in spec.stop_tokens or (spec.stop_check is not None and spec.stop_check(token)):
            self.status = Status.STOPPED
        elif self.generated >= spec.max_tokens:
            self.status = Status.COMPLETE

    def identity(self) -> object:
        """Equal for requests that ranks have made from the same call."""
        spec = self.spec
        ending = (spec.max_tokens, spec.min_tokens, spec.stop_tokens, spec.early_bans)
        return zlib.crc32(self.tokens), ending, spec.sampling, spec.biases

    def fail(self, error: BaseException) -> None:
        self.error, self.status = error, Status.FAILED

    def notify(self) -> None:
        if ended := self.ended:
            # The caller of a huge batch holds each request until the last has ended.
            self.page_keys = []
            if self.spec.constraint is not None or self.spec.stop_check is not None:
                self.spec = replace(self.spec, constraint=None, stop_check=None)
        if ended or self.spec.wants.stream:
            self.listener(Update(self, self.generated, ended))

    def marks(self) -> Marks | None:
        """`None` if nothing is penalised, biased or banned."""
        spec = self.spec
        if spec.sampling.penalises:
            marks = Marks(*self._parts(spec.penalised_prompt), spec.early_bans)
        elif spec.is_biased or (spec.min_tokens and spec.early_bans):
            marks = Marks(_NONE, _NONE, spec.early_bans)
        else:
            return None
        if (biases := spec.biases) is None or not biases.has_marks:
            return marks
        return marks._replace(biases=biases.by_token(*self._parts(spec.padded_prompt)), other_bias=biases.others)

    def outdates_marks(self, chunk: Chunk) -> bool:
        """Whether they have changed with the result of `chunk`, by more than the runner adds itself."""
        if chunk.draws and self.spec.biases is not None and self.spec.biases.marks_change:
            return True
        return chunk.draws > 1 and self.spec.sampling.penalises

    def _parts(self, prompt: array[int] | None) -> tuple[array[int], array[int]]:
        """`prompt`, or else its own, and the answer."""
        return self.tokens[: self.prompt_length] if prompt is None else prompt, self.tokens[self.prompt_length :]

    def _banned(self) -> Sequence[int]:
        return () if self.spec.biases is None else self.spec.biases.banned(*self._parts(self.spec.padded_prompt))

    def _no_token(self) -> Exception:
        place = f"token {self.generated + 1} of an answer"
        if self.spec.biases is not None or (self.spec.constraint is not None and self.generated < self.spec.min_tokens):
            return InvalidRequestError(
                f"Nothing is left to draw for {place}. Loosen the settings that ban tokens, such as allowed_token_ids, "
                "bad_words, min_tokens and no_repeat_ngram_size. If they cannot ban all, the model's logits are NaN."
            )
        return EngineError(
            f"The model's logits for {place} are NaN or infinite. "
            "Its weights may have diverged; if it is in float16, try bfloat16 or float32."
        )
