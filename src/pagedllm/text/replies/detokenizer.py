"""Turning an answer into text as it grows, and finding its stop strings."""

from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
_CHARACTER_BYTES = 4


class Style(NamedTuple):
    """What a text holds besides the answer's words."""

    special_tokens: bool = False
    stop_string: bool = False
    unspaced: Mapping[int, str] = {}  # the spellings of tokens between which the decoder may put no space


_BARE = Style()


class Thought:
    """Finds the reasoning that a growing reply starts with."""

    def __init__(self, opens: str, closes: str, is_open: bool) -> None:
        self._opens, self._closes = opens, closes
        self._recent = ""
        self._state = "open" if is_open else "undecided"

    def length_in(self, new: str) -> int:
        """How much of this new text is reasoning, or the whitespace after it."""
        rest = self._recent + new
        if self._state == "undecided":
            self._recent = rest = rest.lstrip()
            if rest.startswith(self._opens):
                self._state = "open"
            elif not self._opens.startswith(rest):
                self._state, self._recent = "over", ""
        if self._state == "open":
            self._recent = rest[-len(self._closes) :]
            _, found, rest = rest.partition(self._closes)
            if not found:
                return len(new)
            self._state, self._recent = "closed", ""
        if self._state != "closed":
            return 0
        if rest := rest.lstrip():
            self._state = "over"
        return len(new) - len(rest)


class Detokenizer:
    """What `take` gives out is final: never half a character, nor the start of a stop string."""

    # Each waiting request with a stop string holds one.
    __slots__ = (
        "_context",
        "_follows_unspaced",
        "_held",
        "_hidden",
        "_prompts_own",
        "_ready",
        "_shown",
        "_stop",
        "_stream",
        "_style",
        "_thought",
        "_tokenizer",
        "_trims",
        "_unchecked",
        "_undecoded",
        "stop_string",
    )

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stop: Sequence[str],
        min_tokens: int,
        special: Mapping[int, str] | None = None,
        shown: Collection[int] = (),
        is_reply: bool = False,
        thought: Thought | None = None,
        style: Style = _BARE,
    ) -> None:
        """`special` tokens are left out of the text, but for those that are `shown`. A stop string may hold any.

        If it `is_reply`, the text starts a turn of a chat, and does not go on from the prompt's last word. Stop
        strings do not count within its `thought`.
        """
        special, shown = ({}, ()) if style.special_tokens else (special or {}, shown)
        self._style, self._follows_unspaced = style, False
        stopping = (
            {token: text for token, text in special.items() if any(text in each for each in stop)} if stop else {}
        )
        self._shown = {token: special[token] for token in shown} | stopping
        self._hidden = tuple(text for token, text in stopping.items() if token not in shown)
        self._tokenizer = tokenizer.backend_tokenizer
        self._stop, self._thought = stop, thought
        self._unchecked = min_tokens
        self._ready: list[str] = []
        self._held = ""
        self._trims = is_reply
        self.stop_string: str | None = None

        # Whether a token starts with a space can depend on there being one before it.
        context = list(prompt[-_CONTEXT_TOKENS:])
        # The bytes of a character that the prompt leaves unfinished are decoded with the answer's.
        ends = range(len(context), max(len(context) - _CHARACTER_BYTES, -1), -1)
        whole = next((end for end in ends if not self._decode(context[:end]).endswith(_BROKEN)), len(context))
        self._context = context[:whole]
        self._stream = self._new_stream(self._context)
        self._undecoded = context[whole:]
        self._prompts_own = self._decode(self._undecoded)
        for token in self._undecoded:
            self._stream.step(self._tokenizer, token)

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower
            # Stray bytes have changed how the text before them decodes, and that text is already out.
            self._stream = self._new_stream(self._undecoded)
            text = self._decode(self._undecoded)
        self._unchecked -= 1
        if unspaced := self._style.unspaced:
            text = unspaced.get(token, text) if self._follows_unspaced else text
            self._follows_unspaced = token in unspaced
        if token in self._shown:
            if text is None and (text := self._decode(self._undecoded)):
                # Stray bytes come out before the marker, not after it.
                self._stream = self._new_stream(self._context)
            text = f"{text}{self._shown[token]}"
        if text is not None:
            self._undecoded.clear()
            self._extend(text)
        return self.stop_string is not None

    def finish(self) -> None:
        """Release what was held back, less a last character whose bytes never all came."""
        if self.stop_string is None:
            self._extend(self._decode(self._undecoded).rstrip(_BROKEN))
        self._ready.append(self._held)
        self._held = ""

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        for hidden in self._hidden:
            text = text.replace(hidden, "")
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not self._style.special_tokens))

    def _new_stream(self, before: list[int]) -> DecodeStream:
        return DecodeStream(before, skip_special_tokens=not self._style.special_tokens)

    def _extend(self, new: str) -> None:
        if self._prompts_own or (self._trims and new):
            new = new[len(commonprefix([self._prompts_own, new])) :].removeprefix(" " * self._trims)  # noqa: RUF071
            self._prompts_own, self._trims = "", False
        if self._thought is not None and (length := self._thought.length_in(new)):
            self._ready.append(self._held + new[:length])
            self._held, new = "", new[length:]
        text = self._held + new
        found = [(text.index(stop), stop) for stop in self._stop if self._unchecked < 0 and stop in text]
        if found:
            end, self.stop_string = min(found)
            end += len(self.stop_string) * self._style.stop_string
            self._held = ""
        else:
            end = len(text) - max((overlap(text, stop) for stop in self._stop), default=0)
            self._held = text[end:]
        self._ready.append(text[:end])


def overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that could still grow into `stop`."""
    return next((size for size in range(min(len(text), len(stop) - 1), 0, -1) if text.endswith(stop[:size])), 0)


class Spellings:
    """Each token's text, as it is in the middle of a sentence. Some tokenizers drop a space at the start."""

    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._before = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._start = self._decode(self._before, skip_special_tokens=False)

    def of(self, token: int) -> str:
        return str(self._decode([*self._before, token], skip_special_tokens=False)).removeprefix(self._start)
