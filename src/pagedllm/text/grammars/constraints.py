"""Letting a model reason freely before a grammar holds its reply, and choose among several grammars."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pagedllm.engine.requests.spec import Constraint
from pagedllm.errors import InvalidRequestError
from pagedllm.text.forms.turn import Turn

Start = Callable[[], Constraint]

# Reasoning is cut short so that the reply has half of the token limit, or this many tokens if that is less.
_KEPT_FOR_REPLY = 1024
_RECENT_TOKENS = 32


class Either:
    """Follows all of `options` for as long as the tokens suit them."""

    def __init__(self, options: Sequence[Constraint]) -> None:
        self._options = options
        self._masks: list[int] = []

    def allowed(self) -> bytes:
        self._masks = [int.from_bytes(option.allowed(), "little") for option in self._options]
        return _bytes(functools.reduce(operator.or_, self._masks))

    def advance(self, token: int) -> bool:
        self._options = [option for option, mask in zip(self._options, self._masks, strict=True) if mask >> token & 1]
        if not self._options:  # it must fail this request, and not the next step
            raise InvalidRequestError("A token outside the grammar was drawn. Use milder penalties and temperature.")
        return any([option.advance(token) for option in self._options])  # noqa: C419 - each must be told


class Forced:
    """These very tokens, and then what `then` starts."""

    def __init__(self, tokens: Sequence[int], then: Start) -> None:
        self._tokens, self._start = deque(tokens), then

    @functools.cached_property
    def _then(self) -> Constraint:
        return self._start()

    def allowed(self) -> bytes:
        return _bytes(1 << self._tokens[0]) if self._tokens else self._then.allowed()

    def advance(self, token: int) -> bool:
        if not self._tokens:
            return self._then.advance(token)
        self._tokens.popleft()
        return False


class Thinking:
    """Any tokens but those that end a reply, until `closes` has been written. After `budget` of them, it is forced."""

    def __init__(self, tokenizer: Any, closes: str, budget: int, free: bytes, then: Start) -> None:
        self._decode, self._closes, self._budget, self._free = tokenizer.backend_tokenizer.decode, closes, budget, free
        self._start, self._closing = then, _encode(tokenizer, closes)
        self._recent: deque[int] = deque(maxlen=_RECENT_TOKENS)
        self._then: Constraint | None = None if budget > 0 else Forced(self._closing, then)

    def allowed(self) -> bytes:
        return self._free if self._then is None else self._then.allowed()

    def advance(self, token: int) -> bool:
        if self._then is not None:
            return self._then.advance(token)
        self._recent.append(token)
        self._budget -= 1
        if self._closes in self._decode(list(self._recent), skip_special_tokens=False):
            self._then = self._start()
        elif self._budget <= 0:
            self._then = Forced(self._closing, self._start)
        return False


class Replies:
    """Makes the constraint of each of a prompt's answers: any reasoning, and then an answer or calls."""

    def __init__(self, tokenizer: Any, turn: Turn, answer: Start | None, calls: Start | None) -> None:
        self._tokenizer, self._turn = tokenizer, turn
        self._replies = [(lead, start) for lead, start in ((turn.answers, answer), ("", calls)) if start is not None]

    def at_once(self, lead: bool = True) -> Constraint:
        """Without a `lead`, the prompt has already begun the reply."""
        options = [
            Forced(_encode(self._tokenizer, text), start) if text and lead else start() for text, start in self._replies
        ]
        return options[0] if len(options) == 1 else Either(options)

    def after_thinking(self, is_thinking: bool, max_tokens: int, vocab: int, ends: frozenset[int]) -> Constraint:
        tokenizer, turn = self._tokenizer, self._turn
        opens = [] if is_thinking else _encode(tokenizer, turn.opens)
        resumes = _encode(tokenizer, turn.resumes)
        frame = len(opens) + len(_encode(tokenizer, turn.closes + turn.resumes + turn.answers))
        budget = max_tokens - min(max_tokens // 2, _KEPT_FOR_REPLY) - frame
        free = _bytes((1 << vocab) - 1 & ~sum(1 << token for token in ends - {*_encode(tokenizer, turn.closes)}))

        def resumed() -> Constraint:
            # Whitespace is the model's to choose.
            return Either([Forced(resumes, self.at_once), *([] if turn.resumes.strip() else [self.at_once()])])

        thinking = Forced(opens, lambda: Thinking(tokenizer, turn.closes, budget, free, resumed))
        return thinking if is_thinking else Either([self.at_once(), *[thinking] * (budget > 0)])


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False)) if text else []


def _bytes(mask: int) -> bytes:
    return mask.to_bytes(-(-mask.bit_length() // 8), "little")
