"""Turning an answer into text as it grows, and finding its stop strings."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """What `take` gives out is final: never half a character, nor the start of a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stop: Sequence[str],
        min_tokens: int,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        """Special tokens are left out of the text, but for those that are `shown`."""
        self._shown = shown or {}
        self._tokenizer = tokenizer.backend_tokenizer
        self._stop = stop
        self._unchecked = min_tokens
        # Whether a token starts with a space can depend on there being one before it.
        context = list(prompt[-_CONTEXT_TOKENS:])
        whole = not self._tokenizer.decode(context).endswith(_BROKEN)
        self._stream = DecodeStream(context if whole else [], skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._ready: list[str] = []
        self._held = ""
        self.stop_string: str | None = None

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower
            # Stray bytes have changed how the text before them decodes, and that text is already out.
            self._stream = DecodeStream(self._undecoded, skip_special_tokens=True)
            text = self._tokenizer.decode(self._undecoded)
        self._unchecked -= 1
        if token in self._shown:
            text = (text or "") + self._shown[token]
        if text is not None:
            self._undecoded.clear()
            self._extend(text)
        return self.stop_string is not None

    def finish(self) -> None:
        """Release what was held back, less a last character whose bytes never all came."""
        if self.stop_string is None:
            self._extend(self._tokenizer.decode(self._undecoded).rstrip(_BROKEN))
        self._ready.append(self._held)
        self._held = ""

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text

    def _extend(self, new: str) -> None:
        text = self._held + new
        found = [(text.index(stop), stop) for stop in self._stop if self._unchecked < 0 and stop in text]
        if found:
            end, self.stop_string = min(found)
            self._held = ""
        else:
            end = len(text) - max((overlap(text, stop) for stop in self._stop), default=0)
            self._held = text[end:]
        self._ready.append(text[:end])


def overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that could still grow into `stop`."""
    return next((size for size in range(min(len(text), len(stop) - 1), 0, -1) if text.endswith(stop[:size])), 0)
