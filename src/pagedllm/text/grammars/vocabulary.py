"""A tokenizer as llguidance needs it, so that a grammar may spell any added token."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from pagedllm.errors import InvalidRequestError

_known: WeakKeyDictionary[Any, tuple[object, "Vocabulary"]] = WeakKeyDictionary()
_building = threading.Lock()


class Vocabulary:
    """To llguidance a token is either text or a mark, which a grammar can name but no pattern matches.

    It takes for marks the special tokens, and also added tokens such as `<think>` that decode as text.
    """

    def __init__(self, library: Any, tokenizer: Any, size: int, end_tokens: list[int]) -> None:
        self._library = library
        self._reader = reader = library.hf.from_tokenizer(tokenizer, size, end_tokens or None, slices=[])
        self._texts = [b""] * size
        for token in tokenizer.get_vocab().values():
            self._texts[token] = reader.decode_bytes([token])
        self._marks = frozenset(filter(reader.is_special_token, range(size)))
        self._plain = {
            token: added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if token in self._marks and not added.special and token not in reader.eos_tokens
        }
        self._built: dict[frozenset[int], Any] = {}

    def spelled_in(self, grammar: str) -> bool:
        """Whether `grammar` holds the text of an added token that is not special."""
        unescaped = grammar.replace("\\", "")
        return any(text in unescaped for text in self._plain.values())

    def tokens(self, added_as_text: bool) -> Any:
        marks = self._marks.difference(self._plain) if added_as_text else self._marks
        with _building:
            if marks not in self._built:
                wrapper = self._library.TokenizerWrapper(_Encoder(self._reader, self._texts, marks))
                self._built[marks] = self._library.LLTokenizer(wrapper, eos_token=self._reader.eos_tokens)
            return self._built[marks]


def vocabulary_of(library: Any, tokenizer: Any, vocab_size: int, end_tokens: list[int]) -> Vocabulary:
    key = (len(tokenizer), vocab_size, end_tokens)
    with _building:  # it takes about a second
        if tokenizer not in _known or _known[tokenizer][0] != key:
            try:
                _known[tokenizer] = key, Vocabulary(library, tokenizer, max(len(tokenizer), vocab_size), end_tokens)
            except ValueError as error:
                raise InvalidRequestError(f"Grammars cannot be used with this tokenizer: {error}") from error
        return _known[tokenizer][1]


class _Encoder:
    """Encodes the text that a grammar forces. A mark there would be forced and then refused, so it goes in pieces."""

    bos_token_id = None

    def __init__(self, reader: Any, texts: list[bytes], marks: frozenset[int]) -> None:
        self._reader = reader
        self._marks = marks
        self.tokens = texts
        self.eos_token_id = reader.eos_token
        self.special_token_ids = sorted(marks)

    def __call__(self, text: bytes) -> list[int]:
        encoded: list[int] = []
        for token in self._reader.tokenize_bytes(text):
            encoded += self._reader.greedy_tokenize(self.tokens[token].decode()) if token in self._marks else [token]
        return encoded
