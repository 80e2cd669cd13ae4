"""Making LlamaIndex count tokens as the model does.

It packs prompts with one tokenizer for the whole process, and offers an LLM no way to bring its own.
"""

from functools import lru_cache, partial
from typing import Any

import llama_index.core
from llama_index.core import Settings

from pagedllm.frameworks import LazyModel

_WORD_CHARACTERS, _WORDS_KEPT = 32, 2**15
_TEXT_CHARACTERS, _TEXTS_KEPT = 100_000, 16


class ModelTokens:
    """Stands in for LlamaIndex's tokenizer. With several models it gives the highest count, which suits them all.

    It has no `encode` method, since LlamaIndex would keep only that.
    """

    def __init__(self, model: LazyModel) -> None:
        self._first = [model]  # counts until a model is in use, so that nothing loads before it must
        self._tokenizers: dict[str | int, Any] = {}
        self._count = _counter(self._tokenizers)

    def __call__(self, text: str) -> list[int]:
        for model in self._first:
            return model.encode(text)
        return self._count(text)

    def add(self, tokenizer: Any) -> None:
        key = tokenizer.name_or_path or id(tokenizer)
        if key not in self._tokenizers:
            self._tokenizers = self._tokenizers | {key: tokenizer}  # a new dict, as other threads may be counting
            self._count = _counter(self._tokenizers)
            self._first = []  # a global must not keep weights alive


def _counter(tokenizers: dict[str | int, Any]) -> Any:
    """To pack a prompt, LlamaIndex counts its context, or each word of it, and then packs it again."""

    def encode(text: str) -> list[int]:
        encoded = (each(text, add_special_tokens=False, verbose=False) for each in tokenizers.values())
        return max((each["input_ids"] for each in encoded), key=len)

    of_word, of_text = lru_cache(_WORDS_KEPT)(encode), lru_cache(_TEXTS_KEPT)(encode)

    def count(text: str) -> list[int]:
        if len(text) > _TEXT_CHARACTERS:
            return encode(text)
        return list(of_word(text) if len(text) <= _WORD_CHARACTERS else of_text(text))

    return count


def offer(model: LazyModel) -> ModelTokens | None:
    """Replace LlamaIndex's default tokenizer. Returns what counts now, unless that is the user's."""
    current = llama_index.core.global_tokenizer
    if current is None or _is_default(current):
        current = Settings.tokenizer = ModelTokens(model)
        # Touching Settings.context_window or Settings.num_output builds a packer that keeps the tokenizer of the time.
        for name in ("_prompt_helper", "_chat_prompt_helper"):
            counter: Any = getattr(getattr(Settings, name, None), "_token_counter", None)
            if counter is not None and _is_default(counter.tokenizer):
                counter.tokenizer = current
    return current if isinstance(current, ModelTokens) else None


def _is_default(tokenizer: Any) -> bool:
    """LlamaIndex stores its default where the user's would be, the first time that anything counts."""
    return (
        isinstance(tokenizer, partial)
        and tokenizer.keywords == {"allowed_special": "all"}
        and getattr(getattr(tokenizer.func, "__self__", None), "name", None) == "cl100k_base"
    )
