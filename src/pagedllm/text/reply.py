"""Parting a reply, as it grows, into reasoning, content and calls of tools."""

import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pagedllm.outputs import InvalidToolCall, ToolCall
from pagedllm.text.detokenizer import overlap
from pagedllm.text.forms.calls import BARE, Call, CallForm
from pagedllm.text.forms.form import Form
from pagedllm.text.forms.markers import pieces
from pagedllm.text.forms.values import JSON, kinds_of, typed
from pagedllm.text.tool_grammar import is_written_as_json
from pagedllm.text.tools import Offer

_BETWEEN, _REASONING, _CONTENT, _CALLS = range(4)


@dataclass
class Parts:
    """What is new. Calls come only at the end."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    invalid: list[InvalidToolCall] = field(default_factory=list)

    def add_calls(self, calls: Iterable[Call]) -> None:
        self.calls += [ToolCall(_new_id(), name, arguments) for name, arguments in calls]

    def add_invalid(self, text: str, error: str, names: Sequence[str]) -> None:
        named = [
            (found.start(), name) for name in names if (found := re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
        ]
        self.invalid.append(InvalidToolCall(_new_id(), min(named)[1] if named else None, text.strip(), error))


class Reader:
    """What it gives out is final, so it holds back whatever may turn out to be a marker."""

    def __init__(self, form: Form, offer: Offer | None, prompt: str, constrained: bool = False) -> None:
        """If it is `constrained`, a grammar holds the reply."""
        self._turn, self._offer, self._constrained = form.turn, offer, constrained
        self._forms: list[CallForm] = [] if offer is None else [form.calls, *[BARE] * constrained]
        self._starts = {
            start: each for each in self._forms[::-1] for start in each.starts(offer.names if offer else ())
        }
        self._marked = [start for start, each in self._starts.items() if each.is_marked]
        turn = form.turn
        reasons = [turn.opens, turn.closes, turn.resumes, turn.answers] if turn.opens else []
        written = "\0".join([*reasons, *(str(part) for each in self._forms for part in vars(each).values())])
        self.special = {token: text for token, text in form.special.items() if text in written}
        self._state, self._held, self._gap = _BETWEEN, "", ""
        self._answered = self._passed_marker = self._reasoned = False
        self.read(turn.begun(prompt))
        self._held = self._gap = ""
        self.is_thinking = self._state == _REASONING

    def read(self, text: str) -> Parts:
        self._held += text
        return self._advance(Parts(), ended=False)

    def finish(self, text: str, truncated: bool) -> Parts:
        self._held += text
        parts = self._advance(Parts(), ended=True)
        while self._state == _CALLS:
            self._read_calls(parts, truncated)
            self._advance(parts, ended=True)
        if self._state == _CONTENT and not (parts.calls or parts.invalid):
            parts.content += self._gap
        return parts

    def _advance(self, parts: Parts, ended: bool) -> Parts:
        steps = {_BETWEEN: self._begin, _REASONING: self._reason, _CONTENT: self._answer}
        while self._state != _CALLS and steps[self._state](parts, ended):
            pass
        return parts

    def _begin(self, parts: Parts, ended: bool) -> bool:
        """Each of the three steps returns whether it has left its state."""
        turn, rest = self._turn, self._held.lstrip()
        opens = [turn.opens] if turn.opens and not self._answered else []
        if not ended and any(each != rest and each.startswith(rest) for each in (*opens, *turn.fillers, *self._starts)):
            return False
        if not (rest or (self._held and ended and not self._passed_marker)):
            return False
        # The longest, since one may begin with another.
        found = max(
            (each for each in (*opens, *turn.fillers, *self._starts) if rest.startswith(each)), key=len, default=""
        )
        if not found:
            self._state, self._held = _CONTENT, rest if self._passed_marker and not self._answered else self._held
        elif found in opens or found in turn.fillers:
            self._state, self._held = _REASONING if found in opens else _BETWEEN, rest[len(found) :]
            self._passed_marker = True
        else:
            self._state, self._held = _CALLS, rest
        return True

    def _reason(self, parts: Parts, ended: bool) -> bool:
        text, marker = self._take_until([self._turn.closes], ended)
        text = self._spaced(text if self._reasoned else text.lstrip())
        parts.reasoning += text
        self._reasoned |= bool(text)
        if marker:
            self._state, self._gap = _BETWEEN, ""
        return bool(marker)

    def _answer(self, parts: Parts, ended: bool) -> bool:
        # What a grammar allows is the answer, whatever it looks like.
        text, marker = self._take_until([] if self._constrained else [*self._marked, *self._turn.ends], ended)
        for special in self.special.values():
            text = text.replace(special, "")
        parts.content += self._spaced(text) if self._offer is not None else text
        self._answered |= bool(text.strip())
        if marker:
            self._state = _CALLS if marker in self._marked else _BETWEEN
        return bool(marker)

    def _take_until(self, markers: list[str], ended: bool) -> tuple[str, str]:
        """The text before the first of them, and that one, which stays held."""
        held = self._held
        end, marker = min(((held.index(each), each) for each in markers if each in held), default=(len(held), ""))
        if not (marker or ended):
            end -= max((overlap(held, each) for each in markers), default=0)
        self._held = held[end:]
        return held[:end], marker

    def _spaced(self, text: str) -> str:
        """Whitespace waits for what follows it: before a marker, it is no part of the text."""
        text = self._gap + text
        ready = text.rstrip()
        self._gap = text[len(ready) :]
        return ready

    def _read_calls(self, parts: Parts, truncated: bool) -> None:
        assert self._offer is not None
        text, names = self._held, self._offer.names
        form = next(each for start, each in self._starts.items() if text.startswith(start))
        calls, end, error = form.read(text, self._typed)
        # Without a marker, only a known name tells a call from an answer in JSON.
        if not form.is_marked and text.startswith(("{", "[")) and not (calls and calls[0][0] in names):
            named = re.match(r'\[?\{"name":\s*"([^"]*)",\s*"(?:arguments|parameters)"', text)
            if calls or not named or named[1] not in names:
                self._state = _CONTENT
                return
        parts.add_calls(calls)
        if error:
            later = [text.find(start, end + len(start) + 1) for start in self._marked] if not calls else []
            stop = min((place for place in later if place >= 0), default=len(text))
            parts.add_invalid(
                text[end:stop],
                "It was cut off." if truncated and stop == len(text) else f"It is malformed: {error}.",
                names,
            )
            end = stop
        elif truncated and any(piece.startswith(text[end:].strip()) for piece in pieces(form.tail)):
            end = len(text)  # half of a closing marker
        self._state, self._held, self._passed_marker = _BETWEEN, text[end:], True

    def _typed(self, name: str, key: str, text: str) -> Any:
        assert self._offer is not None
        function: Any = next((each["function"] for each in self._offer.schemas if each["function"]["name"] == name), {})
        root = function.get("parameters") or {}
        schema = (root.get("properties") or {}).get(key)
        if self._constrained and is_written_as_json(schema, root):
            return JSON.decode(text)
        return typed(text, kinds_of(schema, root))


def _new_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral insists on nine
