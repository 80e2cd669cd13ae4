"""What the scheduler asks of a runner, and what it gets back. All of it is plain data.

A running request has a *seat*, under which the runner keeps its page table and settings. So a plan holds only
what has changed. Token ids and page numbers travel in `array("i")`, which reaches numpy without a loop.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pagedllm.columns import Span

NO_TOKEN = -1  # drawn from logits that hold NaN, or that allow nothing
LAST_DRAWN = -2  # stands for the token that the seat drew in a step whose result is not back yet
BLANK = -1  # the state of a request that has computed nothing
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
    typical_p: float = 1.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class Seating(NamedTuple):
    """A request takes a seat. The noise of a draw follows from `seed` and its place after the prompt."""

    seat: int
    sampling: Sampling
    seed: int
    prompt_length: int
    first_pass: int = 0  # see `Request`
    min_tokens: int = 0  # until the answer has so many, the tokens that stop it are banned
    biased: bool = False  # whether its marks have biases
    shift: int = 0  # from a token's place to its position, unless a chunk gives the positions
    adapter: int = 0  # the number that the kernels know it by
    keeps_logits: bool = False  # return those of each draw


class Marks(NamedTuple):
    """The tokens that a seat's penalties and bans apply to. The runner adds each one that is drawn without a draft."""

    prompt: array[int]
    answer: array[int]
    stops: frozenset[int]
    biases: Mapping[int, float] | None = None  # added to these tokens' logits
    other_bias: float = 0.0  # added to all the others


class Scoring(NamedTuple):
    """A wish for the log-probabilities of `targets`, which follow a chunk's positions from `first` on."""

    targets: array[int]
    alternatives: int
    first: int = 0


class Chunk(NamedTuple):
    """One request's share of a step: `tokens`, from position `start`."""

    seat: int
    start: int
    tokens: array[int]
    draws: int = 0  # a token is drawn after so many of its last positions; more than one where it ends in a draft
    scoring: Scoring | None = None
    keep: int = 0  # return the logits of this many last positions
    positions: array[int] | None = None  # what the model is told, if not the shifted places
    inputs: Mapping[str, Any] = {}  # its rows of the request's columns
    spans: Sequence[Span] = ()
    hidden: Any = False  # the value of `output_hidden_states` for its pass
    allowed: bytes | None = None  # what may be drawn: a bit for each token, lowest first
    banned: Sequence[int] = ()  # what may not be drawn, even if it is allowed

    @property
    def is_masked(self) -> bool:
        return self.allowed is not None or bool(self.banned)


class Decodes(NamedTuple):
    """The requests that only compute one token and draw the next. They are most of a large batch."""

    seats: array[int]
    positions: array[int]
    tokens: array[int]

    @classmethod
    def none(cls) -> Decodes:
        return cls(array("i"), array("i"), array("i"))


@dataclass(eq=False, slots=True)
class Parcel:
    """A request's past outside the pool: the keys and values of its tokens `start:end`, and its states at `end`."""

    start: int
    end: int
    # By the number of the call of attention, two tensors of `[kv_heads, tokens, dim]`. A windowed layer's may lack
    # the first tokens.
    layers: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    states: dict[str, list[Any]] = field(default_factory=dict)  # by the name of the recurrent module
    wait: Callable[[], None] = lambda: None  # until it is filled. It raises if memory ran out.


class Transfer(NamedTuple):
    """A copy between a parcel and the pool, in either direction."""

    parcel: Parcel
    pages: array[int]  # as in `Request.pages`
    seat: int


class Swap(NamedTuple):
    """A copy between `pages` of the pool and `rows` of the host tier, in either direction."""

    pages: array[int]
    rows: array[int]


class SavedState(NamedTuple):
    """A copy between a seat's recurrent state and the pages that keep its bytes, in either direction."""

    seat: int
    pages: array[int]


@dataclass(slots=True)
class Changes:
    """What a runner does before a step, in this order."""

    pool_pages: int  # the pool grows to this
    exports: list[Transfer | Swap] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # of pages, each (from, to)
    seatings: list[Seating] = field(default_factory=list)
    marks: dict[int, Marks] = field(default_factory=dict)  # by seat, in place of those that it had
    pages: array[int] = field(default_factory=lambda: array("i"))  # seat, index in `Request.pages`, page; and so on
    state_slots: int = 0  # where layers are recurrent, so many seats have states
    states: dict[int, int] = field(default_factory=dict)  # these seats take another's state, or `BLANK`
    imports: list[Swap | Transfer | SavedState] = field(default_factory=list)


@dataclass(slots=True)
class StepPlan:
    changes: Changes
    decodes: Decodes
    chunks: list[Chunk]
    saves: Sequence[SavedState] = ()  # of the states that the step leaves


# Token id -> (log-probability, rank), with the token in question first.
TokenLogprobs = dict[int, tuple[float, int]]


@dataclass(slots=True)
class StepResult:
    """`decoded` has a token for each decode. Of the others, two go by seat, and the rest by a chunk's place."""

    decoded: list[int] = field(default_factory=list)
    decoded_logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # by seat
    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    logits: dict[int, Any] = field(default_factory=dict)  # tensors, `[keep, vocab]`
    drawn_logits: dict[int, Any] = field(default_factory=dict)  # by seat, `[draws, vocab]`
    hidden: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # for each layer, `[..., 1, tokens, width]`
