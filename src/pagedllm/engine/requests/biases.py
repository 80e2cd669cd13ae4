"""What is added to a request's logits. Minus infinity bans a token.

Fixed biases stay on the device, in the seat's marks, and cost the host nothing from step to step. The others follow
from the tokens alone, so preemption does not touch them, but the host must have seen the last token.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from pagedllm.errors import InvalidRequestError

BAN = -math.inf
_MOST_VALUES = 1000  # a seat's marks have room for a few more

Tokens = tuple[int, ...]


class Biases:
    """It is never changed, so requests share it.

    Args:
        sequences: Each one's bias goes to its last token, where the others come just before. Biases add up.
        words: Sequences that the answer may not hold. Unlike `sequences`, they cannot begin in the prompt.
        allowed: All other tokens are banned.
        first_bans: Tokens that the answer may not begin with.
        ngram: No run of so many tokens may come twice in prompt and answer.
    """

    def __init__(
        self,
        sequences: Iterable[tuple[Tokens, float]] = (),
        words: Iterable[Tokens] = (),
        allowed: Collection[int] | None = None,
        first_bans: Iterable[int] = (),
        ngram: int = 0,
    ) -> None:
        self.others = 0.0 if allowed is None else BAN  # the bias of a token that has none of its own
        self._fixed = dict.fromkeys(allowed or (), 0.0)
        self._first_bans, self._ngram = list(first_bans), ngram
        self._biases, self._bans, self._words = _Endings(), _Endings(), _Endings()
        for tokens, bias in sequences:
            self._add(tokens, bias, self._bans if bias == BAN else self._biases)
        for tokens in words:
            self._add(tokens, BAN, self._words)
        self.marks_change = bool(self._biases)
        self.has_marks = bool(self._fixed) or self.marks_change
        self.reads_tokens = bool(ngram or self._biases or self._bans or self._words)
        if (values := len(set(self._fixed.values()) - {0, BAN}) + len(self._biases)) > _MOST_VALUES:
            raise InvalidRequestError(
                f"logit_bias and sequence_bias have {values:,} different values, but at most {_MOST_VALUES:,} fit. "
                "Round them, or drop some. Each sequence of several tokens counts as one."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Biases) and vars(self) == vars(other)

    def by_token(self, prompt: array[int], answer: array[int]) -> dict[int, float]:
        """Those for the next draw, apart from `banned`."""
        if not self._biases:
            return self._fixed
        biases = dict(self._fixed)
        for token, bias in self._biases.after(prompt + answer):
            biases[token] = biases.get(token, self.others) + bias
        return biases

    def banned(self, prompt: array[int], answer: array[int]) -> list[int]:
        """The tokens that only the next draw may not give."""
        tokens = prompt + answer
        banned = [token for token, _ in (*self._bans.after(tokens), *self._words.after(answer))]
        return banned + _repeats(tokens, self._ngram) + ([] if answer else self._first_bans)

    def _add(self, tokens: Tokens, bias: float, endings: _Endings) -> None:
        if len(tokens) > 1:
            endings.add(tokens, bias)
        else:
            self._fixed[tokens[0]] = self._fixed.get(tokens[0], self.others) + bias


class _Endings:
    """Sequences' last tokens and biases, found by the tokens before them."""

    def __init__(self) -> None:
        self._by_length: dict[int, dict[Tokens, list[tuple[int, float]]]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Endings) and self._by_length == other._by_length

    def add(self, tokens: Tokens, bias: float) -> None:
        self._by_length.setdefault(len(tokens) - 1, {}).setdefault(tokens[:-1], []).append((tokens[-1], bias))
        self._count += 1

    def after(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        for length, endings in self._by_length.items():
            yield from endings.get(tuple(tokens[-length:]), ())


def _repeats(tokens: array[int], size: int) -> list[int]:
    """The tokens that would end a run of `size` which `tokens` already hold."""
    if not 0 < size <= len(tokens):
        return []
    row = np.frombuffer(tokens, np.int32)
    ends = np.arange(size - 1, len(row))
    for back in range(1, size):
        ends = ends[row[ends - back] == row[-back]]
        if not len(ends):
            break
    return list(set(row[ends].tolist()))
