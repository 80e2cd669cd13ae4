"""What a caller asks of the engine for one sequence."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pagedllm.columns import PLAIN, Columns
from pagedllm.engine.requests.biases import Biases
from pagedllm.step import Parcel, Sampling


class Constraint(Protocol):
    """Says which tokens an answer may go on with. It is pagedllm's own code, and runs on the engine's thread."""

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is complete. Raises `InvalidRequestError` if it never can be."""


class AdapterChoice(NamedTuple):
    key: bytes = b""  # pages are shared only among requests with the same
    number: int = 0  # that the kernels know it by
    # One that we load gets its number at each admission. This is given those in use, and says `None` if none is free.
    take: Callable[[Collection[int]], int | None] | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """All that the model computes a request's keys and values from, besides its tokens."""

    salt: bytes = b""  # pages are shared only among requests with the same
    columns: Columns = PLAIN
    adapter: AdapterChoice = field(default_factory=AdapterChoice)
    # The past of its first tokens. Nothing says that it matches them, so such a request shares no page.
    carried: Parcel | None = None
    # The length that stock's first forward pass would have had, for RoPE that depends on it. By default, the prompt's.
    first_pass: int = 0


@dataclass(frozen=True, slots=True)
class Wants:
    """What the caller is given besides the tokens."""

    stream: bool = False  # news of every token, not only of the end
    alternatives: int | None = None  # the prompt's logprobs, with this many alternatives a token
    scored_from: int = 1  # the first token of the prompt that gets them
    last_logits: int = 0  # those of so many last tokens of the prompt
    drawn_logits: bool = False  # those that each token was drawn from
    hidden: Any = False  # the value of `output_hidden_states`
    hidden_from: int = 0  # the first token that gets them
    past: bool = False  # its keys, values and states, when it ends


@dataclass(frozen=True, slots=True)
class Spec:
    max_tokens: int  # with none, the request only computes its prompt
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # until then, stop tokens cannot be drawn
    stop_check: Callable[[int], bool] | None = None  # pagedllm's own code, given each new token
    constraint: Constraint | None = None
    biases: Biases | None = None
    penalised_prompt: array[int] | None = None  # what the repetition penalty sees, if not the prompt
    padded_prompt: array[int] | None = None  # what the biases see, if not the prompt
    source: Source = Source()
    wants: Wants = Wants()
    held_back: frozenset[int] | None = None  # what `min_tokens` bans, if not the stop tokens

    @property
    def early_bans(self) -> frozenset[int]:
        return self.stop_tokens if self.held_back is None else self.held_back

    @property
    def is_biased(self) -> bool:
        return self.biases is not None and self.biases.has_marks
