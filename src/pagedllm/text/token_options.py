"""A call's `tokenization_kwargs`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any, Self

from pagedllm import vllm_names
from pagedllm.checks import is_integer, require, require_integer
from pagedllm.errors import InvalidRequestError


@dataclass(frozen=True)
class TokenOptions:
    """With vLLM's names and meanings."""

    add_special_tokens: bool | None = None  # by default to a text, but not to what a template has written
    truncate_prompt_tokens: int | None = None  # -1 is as many as leave room for one token of an answer
    truncation_side: str | None = None  # by default the left, so that the end is kept
    truncation: bool | str | None = None  # transformers' way to ask for `max_length` tokens
    max_length: int | None = None

    def __post_init__(self) -> None:
        adds, most, side = self.add_special_tokens, self.truncate_prompt_tokens, self.truncation_side
        require(isinstance(adds, bool | None), "add_special_tokens", "True or False", adds)
        is_count = most is None or (is_integer(most) and (most == -1 or most > 0))
        require(is_count, "truncate_prompt_tokens", "an integer above 0, or -1", most)
        require(side in (None, "left", "right"), "truncation_side", '"left" or "right"', side)
        known = self.truncation in (None, True, False, "longest_first", "do_not_truncate")
        require(known, "truncation", "True or False", self.truncation)
        require_integer("max_length", self.max_length, 1, optional=True)

    @classmethod
    def of(cls, given: Any) -> Self:
        require(isinstance(given, Mapping | None), "tokenization_kwargs", "a dict", given)
        named, known = vllm_names.TOKENIZATION.sift(given or {}), [each.name for each in fields(cls)]
        for name in named.keys() - set(known):
            raise InvalidRequestError(f"tokenization_kwargs has no key {name}. Its keys are {', '.join(known)}.")
        return cls(**named)

    @property
    def most_tokens(self) -> int | None:
        """`None` if no prompt is to be cut."""
        return (self.max_length or -1) if self.truncation in (True, "longest_first") else self.truncate_prompt_tokens

    def cut(self, tokens: list[int], max_model_len: int, added_by: Any = None) -> list[int]:
        """`added_by` is the tokenizer, if it has put its special tokens around the prompt's own."""
        most = max_model_len - 1 if self.most_tokens == -1 else self.most_tokens
        if most is None or len(tokens) <= most:
            return tokens
        if self.truncation_side == "right":
            return tokens[:most]
        # Unless a side is named, vLLM lets the tokenizer truncate, and that keeps the BOS.
        first = 0 if self.truncation_side or added_by is None else min(_opening_tokens(added_by), most)
        return tokens[:first] + tokens[len(tokens) - most + first :]


def _opening_tokens(tokenizer: Any) -> int:
    """How many special tokens it puts before a text."""
    return sum(takewhile(bool, tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]))
