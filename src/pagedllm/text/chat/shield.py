"""Following other people's text through a template, so that the control tokens which it spells stay text.

Before rendering, a mark goes after each character at which a control token might begin. Afterwards the marks are taken
out, and their places tell such a spelling from the template's own token.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from pagedllm.errors import InvalidRequestError
from pagedllm.text.chat.control_tokens import ControlTokens, starts_of

_MARKS = (range(0xFDD0, 0xFDF0), range(0xE000, 0xF900))  # Unicode's noncharacters, and its private ones
_ESCAPED = re.compile(r"\\u([ef][0-9a-f]{3})")
_MODELS_OWN = ("content", "reasoning", "reasoning_content", "thinking")


class Shield:
    def __init__(self, controls: ControlTokens, everything: Any, placeholders: Sequence[str] = ()) -> None:
        """`everything` is all that will be rendered, in which the mark must not occur.

        `placeholders` stand for media, so not even a model's own reply may hold one.
        """
        self._starts, self._reply_starts = (
            re.compile(f"{own.pattern}|{starts_of(placeholders).pattern}", re.DOTALL) if placeholders else own
            for own in (controls.starts, controls.turn_starts)
        )
        taken = set(_ESCAPED.findall(repr(everything)))  # `repr` escapes all of `_MARKS`
        code = next((code for code in chain(*_MARKS) if f"{code:x}" not in taken), None)
        if code is None:
            raise InvalidRequestError("A prompt may not hold every one of Unicode's private characters.")
        self._mark = chr(code)
        self._marks = re.compile(rf"{self._mark}|\\{{1,4}}u{code:x}")  # a template may escape it, even twice

    def cover(self, value: Any) -> Any:
        """A copy of `value` in which every string is marked."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self.cover(key): self.cover(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.cover, value))
        return value

    def cover_reply(self, text: str) -> str:
        """A model's own markers, such as `<think>`, stay tokens. But it may have quoted a user who spelled a turn."""
        return self._reply_starts.sub(rf"\g<0>{self._mark}", text)

    def cover_message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        own = _MODELS_OWN if message["role"] == "assistant" else ()
        return {
            key: self.cover_reply(value) if key in own and isinstance(value, str) else self.cover(value)
            for key, value in message.items()
        }

    def mark(self, text: str, places: Sequence[int]) -> str:
        """The reverse of `uncover`."""
        ends = [0, *(place + 1 for place in places), len(text)]
        return self._mark.join(text[start:end] for start, end in pairwise(ends))

    def uncover(self, text: str) -> tuple[str, list[int]]:
        """`text` without the marks, and the places in it of the characters that had one."""
        pieces = self._marks.split(text)
        return "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]
