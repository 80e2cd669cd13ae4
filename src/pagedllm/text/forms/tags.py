"""Reading arguments that lie between tags. Nothing is escaped, so a value may spell those tags itself."""

import contextlib
import re
from typing import TYPE_CHECKING, Any

from pagedllm.text.forms.markers import pattern, pieces, search_pattern
from pagedllm.text.forms.signatures import Signatures, stray
from pagedllm.text.forms.values import JSON

if TYPE_CHECKING:
    from pagedllm.text.forms.calls import Tagged

_END = re.compile(r"\s*\Z")


class TaggedArguments:
    """Of one call of the tool `name`. Any fault, or any doubt where a value ends, is a `ValueError`."""

    def __init__(self, form: "Tagged", text: str, tools: Signatures, name: str) -> None:
        self._form, self._text, self._tools, self._name = form, text, tools, name
        starts = "|".join(f"({_exactly(each)})" for each in (form.before_string, form.before_other))
        key = rf"{search_pattern(form.before_key)}\s*([^<>\n]+?)(?:{starts})"
        self._key, self._opening = re.compile(key), re.compile(rf"\s*{key}")
        self._closes = form.after_value.strip()
        self._gap = form.after_value.partition(self._closes)[0]
        self._last = re.compile(pattern(next(iter(pieces(form.tail)), "")) or _END.pattern)
        nests = len(form.before_key.strip()) > 1  # otherwise any tag of HTML would count
        self._tags = re.compile(f"(?P<closes>{re.escape(self._closes)})" + f"|{key}" * nests)

    def read(self, place: int) -> tuple[dict[str, Any], int]:
        text, tools, name = self._text, self._tools, self._name
        arguments: dict[str, Any] = {}
        spelled: set[str] = set()
        while not self._last.match(text, place):
            if not (opening := self._opening.match(text, place)):
                raise ValueError(f"its arguments cannot be read from {text[place : place + 20]!r} on")
            key, start = opening[1], opening.end()
            follows_text = any(isinstance(value, str) for value in arguments.values())
            if follows_text and (key in arguments or not tools.takes(name, key)):
                raise stray(key, key in arguments)
            end = self._end_of_value(key, start)
            written, place = text[start:end].removesuffix(self._gap), end + len(self._closes)
            is_string = self._form.before_string != self._form.before_other and opening[2] is not None
            value = arguments[key] = written if is_string else tools.typed(name, key, written)
            if value == written and self._closes in written and tools.is_json(name, key):
                raise ValueError(f"{key} holds {self._closes}, and may be part of a value before it")
            spelled |= {inner[1] for inner in self._key.finditer(written)}
        if swallowed := spelled.intersection(tools.missing(name, arguments)):
            raise ValueError(f"it is not clear whether {min(swallowed)} is an argument or part of a value")
        return arguments, place

    def _end_of_value(self, key: str, start: int) -> int:
        """Where its closing tag begins: one that closes no tag within the value, and that the call goes on from."""
        text, scan = self._text, start
        if self._tools.is_json(self._name, key):
            with contextlib.suppress(ValueError):  # no tag within JSON's own strings counts
                scan = JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))[1]
        if self._tools.are_enforced and self._closes in text[scan:]:
            return text.index(self._closes, scan)  # the grammar lets no text hold one
        depth, end, limit = 0, None, len(text)
        for tag in self._tags.finditer(text, scan):
            if tag.start() >= limit:
                break
            if not tag["closes"]:
                depth += 1
            elif depth:
                depth -= 1
            elif self._opening.match(text, tag.end()) or _END.match(text, tag.end()):
                return tag.start()
            elif self._last.match(text, tag.end()):
                # The call seems to end here. It does not if it ends once more before another begins.
                end, limit = tag.start(), self._next_call(tag.end())
        if end is None:
            raise ValueError(f"the value of {key} is not closed")
        if re.compile(re.escape(self._closes) + self._last.pattern).search(text, end + 1, limit):
            raise ValueError(f"it is not clear at which {self._closes} the value of {key} ends")
        return end

    def _next_call(self, place: int) -> int:
        if self._form.between and re.compile(pattern(self._form.between)).match(self._text, place):
            return place
        head = re.compile(search_pattern(self._form.head)).search(self._text, place)
        return head.start() if head else len(self._text)


def _exactly(opening: str) -> str:
    """Whitespace after the opening of a value is the value's, beyond what the template puts there."""
    return f"{pattern(opening)}(?:{re.escape(opening[len(opening.rstrip()) :])})?"
