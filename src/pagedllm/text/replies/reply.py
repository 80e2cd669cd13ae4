"""Parting a reply, as it grows, into reasoning, content and calls of tools."""

from pagedllm.text.chat.tools import Offer
from pagedllm.text.forms.form import Form
from pagedllm.text.forms.markers import NAME
from pagedllm.text.replies.call_reader import CallReader
from pagedllm.text.replies.detokenizer import overlap
from pagedllm.text.replies.parts import Parts

_BETWEEN, _REASONING, _CONTENT, _CALLS = range(4)


class Reader:
    """What it gives out is final, so it holds back whatever may turn out to be a marker."""

    def __init__(
        self, form: Form, offer: Offer | None, prompt: str, constrained: bool = False, continued: str = ""
    ) -> None:
        """If it is `constrained`, a grammar holds the reply. `continued` is the message that `prompt` leaves open."""
        turn = self._turn = form.turn
        self._constrained, self._channel = constrained, turn.channel
        calls = self._calls = None if offer is None else CallReader(form, offer, constrained)
        self._starts, self._marked = (calls.starts, calls.marked) if calls else ([], [])
        reasons = [turn.opens, turn.closes, turn.resumes, turn.answers] if turn.opens else []
        written = "\0".join([*reasons, *map(str, vars(calls.form).values() if calls else ())])
        self.special = {token: text for token, text in form.special.items() if text in written}
        # An answer may speak of the markers of reasoning. What a grammar allows is the answer, whatever it looks like.
        self._unseen = [
            text for text in self.special.values() if text not in (turn.opens, turn.closes) and not constrained
        ]
        self._breaks = [] if constrained else [*self._marked, *turn.ends, *[turn.closes] * bool(self._channel)]
        if calls and turn.opens and not constrained:
            self._breaks.append(f"\n{turn.opens}")  # late reasoning, whose calls must not be made either
        self._state, self._held, self._gap = _BETWEEN, "", ""
        self._answered = self._passed_marker = self._reasoned = False
        self.read(turn.begun(prompt))
        # A call that the open message begins is read whole. Those of earlier messages have been made.
        continues_call = self._state == _CALLS and not constrained and self._held.strip() in continued
        self._held, self._gap = self._held if continues_call else "", ""
        self.is_thinking = self._state == _REASONING

    def read(self, text: str) -> Parts:
        self._held += text
        return self._advance(Parts(), ended=False)

    def finish(self, text: str, truncated: bool) -> Parts:
        self._held += text
        parts = self._advance(Parts(), ended=True)
        while self._state == _CALLS:
            assert self._calls is not None
            if end := self._calls.read(self._held, parts, truncated, self._answered):
                self._state, self._held, self._passed_marker = _BETWEEN, self._held[end:], True
            else:
                self._state, length = _CONTENT, len(self._marked[0]) if self._marked else 0
                parts.content += self._spaced(self._held[:length])
                self._held = self._held[length:]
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
        if self._channel and rest.startswith(self._channel[0]):
            return self._begin_channel(rest, *self._channel)
        known = [*filter(None, [turn.opens]), *turn.fillers, *self._starts]
        if not ended and any(each != rest and each.startswith(rest) for each in known):
            return False
        if not (rest or (self._held and ended and not self._passed_marker)):
            return False
        # The longest, since one may begin with another.
        found = max((each for each in known if rest.startswith(each)), key=len, default="")
        if not found:
            self._state = _CONTENT
            if self._passed_marker and not self._answered:
                self._held = self._without_layout(self._held.removesuffix(rest)) + rest
        elif found == turn.opens or found in turn.fillers:
            self._state, self._held = _REASONING if found == turn.opens else _BETWEEN, rest[len(found) :]
            self._passed_marker = True
        else:
            self._state, self._held = _CALLS, rest
        return True

    def _begin_channel(self, rest: str, start: str, thought: str, end: str) -> bool:
        """Models write more headers than their template does, so each is read by what it says."""
        header, found, body = rest.partition(end)
        address = self._calls.form.head.partition(NAME)[0].strip() if self._calls else ""
        if address and address in header:
            self._state, self._held = _CALLS, rest
        elif found:
            self._state, self._held = _REASONING if header.startswith(start + thought) else _CONTENT, body
            self._gap = "\n\n" * (self._answered if self._state == _CONTENT else self._reasoned)
        return self._state != _BETWEEN

    def _without_layout(self, space: str) -> str:
        """Of the whitespace between a marker and the answer, what belongs to the answer."""
        if self._constrained:
            return space.removeprefix(self._turn.resumes)
        return space.rpartition("\n")[2] if "\n" in space else ""

    def _reason(self, parts: Parts, ended: bool) -> bool:
        text, marker = self._take_until([self._turn.closes], ended)
        text = self._spaced(text if self._reasoned else text.lstrip())
        parts.reasoning += text
        self._reasoned |= bool(text)
        if marker:
            self._state, self._gap = _BETWEEN, ""
        return bool(marker)

    def _answer(self, parts: Parts, ended: bool) -> bool:
        text, marker = self._take_until(self._breaks, ended)
        for special in self._unseen:
            text = text.replace(special, "")
        if text and self._calls is None:
            text, self._gap = self._gap + text, ""
        parts.content += text if self._calls is None else self._spaced(text)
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
