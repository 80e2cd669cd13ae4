"""The tokens that give a prompt its structure, and tokenising a text that only spells them."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from pagedllm.text.chat.templates import Template

_ANCHOR = secrets.token_hex(16)
# A model may know these though its template never writes them, as SmolLM3 knows `<tool_response>`.
_USUAL_MARKER = re.compile(r"</?(think|tool_call|tool_response)>|<[|\uff5c].+[|\uff5c]>")
_BRACKETS = {"<": "<\uff1c\ufe64", "[": "[\uff3b\ufe47"}  # with the forms that a normaliser turns into them


class ControlTokens:
    """The special tokens, and the other added tokens that the template uses as markers.

    `starts` matches each character of a text at which one of them might begin, and `turn_starts` each at which one
    begins that ends an assistant's turn or opens another.
    """

    def __init__(self, template: Template) -> None:
        tokenizer = template.tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._added: dict[int, Any] = self._backend.get_added_tokens_decoder()
        self._next_id = max(self._backend.get_vocab_size(False) - 1, *self._added, 0) + 1
        named = set(tokenizer.all_special_tokens)
        used = "\n".join([template.source, template.samples(), str(getattr(tokenizer, "response_template", ""))])
        self._ids = {
            number
            for number, token in self._added.items()
            if token.special or token.content in named or _is_marker(token.content.strip(), used)
        }
        self._spellings = {self._added[number].content for number in self._ids}
        # Any bracket that could open one: a template that deletes words, as SmolLM3's does, might join the rest to it.
        brackets = "".join(
            forms for bracket, forms in _BRACKETS.items() if any(s[0] == bracket for s in self._spellings)
        )
        self.starts = starts_of([*brackets, *(s for s in self._spellings if s[0] not in _BRACKETS)])
        in_use = [spelling for spelling in self._spellings if spelling in used]
        turns = template.turn_markers(re.compile(_any_of(in_use)).findall)
        self.turn_starts = starts_of(turns | ({tokenizer.bos_token, tokenizer.eos_token} - {None}))

    def is_current(self, tokenizer: Any) -> bool:
        """Tokens may be added at any time, and counting them all would take longer than encoding a prompt."""
        return tokenizer.backend_tokenizer is self._backend and self._backend.id_to_token(self._next_id) is None

    def is_spelled_in(self, text: str) -> bool:
        return self.starts.search(text) is not None and any(spelling in text for spelling in self._spellings)

    def as_text(self, text: str, encoding: Any, plain: Sequence[int]) -> list[int]:
        """The ids of `encoding`, without any control token that covers one of the sorted places `plain` of `text`."""
        ids: list[int] = encoding.ids
        tokens: list[int] = []
        first = start = 0  # the token and the character after the last true control token
        spelled = False
        for index in [index for index, token in enumerate(ids) if token in self._ids]:
            begin, end = encoding.token_to_chars(index) or (0, 0)
            if begin == end:  # the tokenizer's own BOS or EOS
                begin = end = len(text) if index else 0
            if bisect_left(plain, begin) < bisect_left(plain, end):
                spelled = True
                continue
            tokens += self._encode(text[start:begin], start == 0) if spelled else ids[first:index]
            tokens.append(ids[index])
            first, start, spelled = index + 1, end, False
        return tokens + (self._encode(text[start:], start == 0) if spelled else ids[first:])

    def _encode(self, text: str, opens_prompt: bool) -> list[int]:
        # SentencePiece puts a space before the start of a prompt, but not after an added token such as the anchor.
        encoding = self._plain.encode(text if opens_prompt else _ANCHOR + text, add_special_tokens=False)
        tokens = []
        for number in encoding.ids[0 if opens_prompt else 1 :]:
            word = self._plain.id_to_token(number)
            if word in self._spellings and word in text:  # the vocabulary itself has it as a piece
                tokens += [piece.id for character in word for piece in self._backend.model.tokenize(character)]
            else:
                tokens.append(self._backend.token_to_id(word))
        return tokens

    @cached_property
    def _plain(self) -> Any:
        """The tokenizer without its control tokens. It shares the vocabulary, but numbers added tokens anew."""
        plain = Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (own := getattr(self._backend, stage)) is not None:
                setattr(plain, stage, own)
        others = [token for number, token in self._added.items() if number not in self._ids]
        plain.add_tokens([*others, AddedToken(_ANCHOR, normalized=False)])
        return plain


def control_tokens(template: Template) -> ControlTokens:
    known: ControlTokens | None = template.facts.get("control_tokens")
    if known is None or not known.is_current(template.tokenizer):
        known = template.facts["control_tokens"] = ControlTokens(template)
    return known


def starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, even where two overlap."""
    return re.compile(f"(?={_any_of(spellings)}).", re.DOTALL)


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _is_marker(word: str, used: str) -> bool:
    """Words and runs of spaces are added tokens too, and a template that only opens a marker implies its end."""
    if not word or word.isalnum() or len(set(word)) == 1:
        return False
    forms = (word, word.replace("/", "", 1), f"{word[0]}/{word[1:]}")
    return _USUAL_MARKER.fullmatch(word) is not None or any(form in used for form in forms)
