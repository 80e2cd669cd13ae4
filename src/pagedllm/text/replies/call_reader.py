"""Reading the calls in a finished reply, and telling them from text that only looks like one."""

import re

from pagedllm.text.chat.tools import Offer
from pagedllm.text.forms.form import Form
from pagedllm.text.forms.markers import MARKER, pieces
from pagedllm.text.forms.signatures import Signatures
from pagedllm.text.grammars.tool_grammar import forced_form, is_written_as_json
from pagedllm.text.replies.parts import Parts

_BARE_CALL = re.compile(r'\[?\{\s*"name":\s*"([^"]*)",\s*"(?:arguments|parameters)"')


class CallReader:
    def __init__(self, form: Form, offer: Offer, constrained: bool) -> None:
        self._names, self._constrained = offer.names, constrained
        self._tools = Signatures(offer.schemas, is_written_as_json if constrained else None)
        self.form = forced_form(form, offer) if constrained else form.calls
        self.starts = self.form.starts(self._names)
        self.marked = self.starts if self.form.is_marked else []

    def read(self, text: str, parts: Parts, truncated: bool, within_answer: bool) -> int:
        """Add the calls that `text` starts with to `parts`. Returns where they end, or 0 if it is only text."""
        calls, end, error = self.form.read(text, self._tools)
        if self._is_text(text, [name for name, _ in calls], within_answer):
            return 0
        parts.add_calls(calls)
        if calls:
            closed = self.form.closed_at(text, end)
            if not error or text[closed:].lstrip().startswith(tuple(self.marked)):
                rest = text[closed:].strip()
                return (
                    len(text) if truncated and any(each.startswith(rest) for each in pieces(self.form.tail)) else closed
                )
        stop = self._end_of_bad_call(text, end)
        cause = "It was cut off." if truncated and stop == len(text) else f"It is malformed: {error}."
        parts.add_invalid(text[end:stop], cause, self._names)
        return stop

    def _is_text(self, text: str, called: list[str], within_answer: bool) -> bool:
        if self.marked:  # an answer may speak of the marker
            after = text.removeprefix(self.marked[0]).lstrip()
            return within_answer and not called and bool(after) and not after.startswith(("{", "[", "<", *self._names))
        if not text.startswith(("{", "[")):
            return False
        # Without a marker, only a known name tells a call from an answer in JSON.
        if called and not self._constrained:
            return called[0] not in self._names
        return not ((named := _BARE_CALL.match(text)) and named[1] in self._names)

    def _end_of_bad_call(self, text: str, start: int) -> int:
        if self.form.is_raw and self.marked and (closings := MARKER.findall(self.form.tail)):
            return _end_of_nest(text, start, self.marked[0], closings)
        ends = [text.find(marker, start + len(marker)) for marker in self.marked]
        if (closing := "".join(pieces(self.form.tail)[-1:])).startswith("<") and closing in text[start:]:
            ends.append(text.index(closing, start) + len(closing))
        return min((end for end in ends if end > 0), default=len(text))


def _end_of_nest(text: str, start: int, opening: str, closings: list[str]) -> int:
    """A value may spell a whole call, which must not be made, or the end of one, which is not the end."""
    closing = next((each for each in reversed(closings) if each in text[start:]), closings[-1])
    depth, end = int(not text[start:].lstrip().startswith(opening)), len(text)
    for marker in re.compile(f"{re.escape(opening)}|({re.escape(closing)})").finditer(text, start):
        if marker[1] is None and end < len(text):
            break
        depth += -1 if marker[1] else 1
        if depth <= 0:
            end = marker.end()
    return end
