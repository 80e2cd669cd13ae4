"""vLLM's names for the two kinds of dict that a prompt may be."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A text, with any images that its placeholders stand for."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """Token ids, to which nothing is added. `prompt` is only handed back in the result."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]
