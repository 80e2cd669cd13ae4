"""Refusing, before any work starts, a request that could never be run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pagedllm.engine.pages.capacity import UNBOUNDED, Capacity
from pagedllm.errors import InvalidRequestError, LimitError, TooLongError
from pagedllm.models.paged_model import ModelFacts
from pagedllm.options import Options

MOST_WAITING = 10_000_000
# Far more than any text takes for a token, so that a huge one is refused before it is tokenised.
_CHARACTERS_A_TOKEN, _LEAST_CHARACTERS = 64, 100_000


def check_queue(requests: int) -> None:
    if requests > MOST_WAITING:
        raise LimitError(f"At most {MOST_WAITING:,} requests may wait for a model at once. Send them in parts.")


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    extrapolates: bool  # max_model_len is only what the model was trained on, and stock runs past it
    pool_tokens: int
    pool_setting: str  # the option that makes the pool larger
    whole_tokens: int = UNBOUNDED  # that the pool holds if no window gives a page back

    @classmethod
    def of(cls, model: ModelFacts, options: Options, capacity: Capacity, pool_setting: str) -> Self:
        whole = capacity.pages // len(model.paging.windows) * capacity.page_size
        unbounded = cls(model.vocab_size, UNBOUNDED, False, capacity.longest, pool_setting, whole)
        return unbounded.with_length(model, options.max_model_len)

    def with_length(self, model: ModelFacts, asked: int | None) -> Self:
        trained = model.max_positions or UNBOUNDED
        if (asked or 0) > trained and not model.extrapolates:
            raise InvalidRequestError(
                f"max_model_len is {asked:,}, but the model has only {trained:,} positions. Lower it."
            )
        return replace(self, max_model_len=asked or trained, extrapolates=model.extrapolates and asked is None)

    def check_text(self, name: str, text: str) -> None:
        tokens = min(self.max_model_len, self.pool_tokens)
        if len(text) > max(_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN * tokens):
            setting = "max_model_len" if tokens == self.max_model_len else self.pool_setting
            raise TooLongError(
                f"{name} has {len(text):,} characters, far more than {tokens:,} tokens hold. "
                f"Shorten it or raise {setting}."
            )

    def check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            token = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise InvalidRequestError(
                f"{name} holds token id {token}, outside the model's vocabulary of {self.vocab_size:,}. "
                "Check that the tokenizer is the model's own."
            )

    def check_prompt(self, name: str, tokens: Sequence[int]) -> None:
        if not tokens:
            raise LimitError(f"{name} is empty. It needs at least one token.")
        if len(tokens) >= self.max_model_len:
            raise TooLongError(
                f"{name} has {len(tokens):,} tokens, but max_model_len is {self.max_model_len:,}, "
                "and that includes the answer. Shorten it or raise max_model_len."
            )
        self.check_tokens(name, tokens)

    def check_fits(self, name: str, prompt_length: int, max_tokens: int) -> None:
        # The last token is drawn but never computed, so it takes no slot.
        if prompt_length + max_tokens - 1 > self.pool_tokens:
            raise TooLongError(
                f"{name} has {prompt_length:,} tokens and may add {max_tokens:,}, but the KV pool holds "
                f"{self.pool_tokens:,}. Ask for fewer or raise {self.pool_setting}."
            )
