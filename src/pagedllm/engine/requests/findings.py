"""What steps have found for a request besides its tokens, as far as its caller `Wants` it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any

from pagedllm.engine.requests.spec import Wants
from pagedllm.step import Chunk, Parcel, Scoring, StepResult, TokenLogprobs


@dataclass(eq=False, slots=True)
class Findings:
    """After a preemption, tokens are computed again. What was found for them the first time stands."""

    wants: Wants
    prompt_length: int
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    logits: list[Any] = field(default_factory=list)  # tensors of `[rows, vocab]`, in order
    hidden: list[tuple[Any, ...]] = field(default_factory=list)  # as in `StepResult`, in order
    hidden_tokens: int = 0
    past: Parcel | None = None  # it stays `None` if the pages were lost just as the request ended

    @property
    def scores_prompt(self) -> bool:
        return self.wants.alternatives is not None and self._next_scored < self.prompt_length

    def first_needed(self, tokens: int) -> int:
        """Of so many, the first token that has to be computed, because something of it is still wanted."""
        wants = self.wants
        return min(
            tokens - max(wants.last_logits, 1),
            self._next_scored - 1 if self.scores_prompt else tokens,
            wants.hidden_from + self.hidden_tokens if wants.hidden else tokens,
        )

    def scoring(self, tokens: array[int], start: int, end: int) -> Scoring | None:
        # While the chunk before is in flight, the prompt seems unscored though only its last token may be left.
        first = max(start + 1, self._next_scored)
        targets = tokens[first : min(end + 1, self.prompt_length)] if self.scores_prompt else None
        return Scoring(targets, self.wants.alternatives or 0, first - 1 - start) if targets else None

    def take(self, chunk: Chunk, index: int, result: StepResult) -> None:
        end = chunk.start + len(chunk.tokens)
        if chunk.scoring is not None:
            first = chunk.start + chunk.scoring.first + 1 - self.wants.scored_from
            self.prompt_logprobs[first:] = result.prompt_logprobs[index]
        if chunk.keep:
            if end - chunk.keep == self.prompt_length - self.wants.last_logits:
                self.logits.clear()
            self.logits.append(result.logits[index])
        if chunk.hidden and (new := end - self.wants.hidden_from - self.hidden_tokens) > 0:
            self.hidden.append(tuple(None if each is None else each[..., -new:, :] for each in result.hidden[index]))
            self.hidden_tokens += new
        if index in result.logprobs:
            self.logprobs.append(result.logprobs[index])

    def take_draws(self, seat: int, count: int, result: StepResult) -> None:
        """For the `count` tokens that the request is keeping, of those that its seat drew."""
        if seat in result.decoded_logprobs:
            self.logprobs.append(result.decoded_logprobs[seat])
        if seat in result.drawn_logits:
            self.logits.append(result.drawn_logits[seat][:count])

    @property
    def _next_scored(self) -> int:
        return self.wants.scored_from + len(self.prompt_logprobs)
