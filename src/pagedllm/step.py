"""What the scheduler asks of a runner, and what it gets back. All of it is plain data.

Token ids and page numbers travel in `array("i")`, which reaches numpy without a loop.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NO_TOKEN = -1  # drawn from logits that hold NaN, or that allow nothing
MOST_SCORED_TOKENS = 256  # prompt tokens scored in a step: each takes a row of logits


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request's tokens are chosen. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_first: bool = False  # vLLM applies min_p before top_p, and transformers after
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class Draw(NamedTuple):
    """The choice of one token, from the logits of a chunk's last position."""

    sampling: Sampling
    seed: int
    number: int  # tokens drawn before this one; with the seed, it fixes the noise
    banned: frozenset[int] | None
    prompt: array[int] | None  # these two only where there are penalties
    answer: array[int] | None
    allowed: bytes | None = None  # a bit for each token, lowest first


class Scoring(NamedTuple):
    """A wish for the log-probabilities of `targets`, which follow a chunk's first positions."""

    targets: array[int]
    alternatives: int


class Chunk(NamedTuple):
    """One request's share of a step: `tokens`, from position `start`."""

    start: int
    tokens: array[int]
    pages: array[int]
    draw: Draw | None
    scoring: Scoring | None
    keep: int = 0  # return the logits of this many last positions
    positions: array[int] | None = None  # what the model is told, if not `start` onwards
    embeddings: Any = None  # a tensor, `[tokens, width]`, that stands in for the tokens


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk]
    pool_pages: int  # the pool grows to this before the step
    copies: list[tuple[int, int]]  # then these pages are copied, each (from, to)


# Token id -> (log-probability, rank), with the token in question first.
TokenLogprobs = dict[int, tuple[float, int]]


@dataclass(slots=True)
class StepResult:
    """Each field is keyed by the chunk's place in the plan."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    logits: dict[int, Any] = field(default_factory=dict)  # tensors, `[keep, vocab]`
