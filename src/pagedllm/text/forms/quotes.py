"""Reading `key='value', ...)` where nothing is escaped, so that a value may spell its own closing quotation mark.

A string ends at the first mark that the call can go on from, unless that leaves a quotation open within it, as in
`f('a', x=`. Then it may also end at the first that leaves none open. The schema and the rest of the call must decide.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pagedllm.text.forms.markers import MARKER, pattern, pieces, search_pattern
from pagedllm.text.forms.signatures import Signatures, stray
from pagedllm.text.forms.values import Literals, unescaped

if TYPE_CHECKING:
    from pagedllm.text.forms.calls import Bracketed

Reading = tuple[dict[str, Any], int]  # the arguments, and where the call's closing bracket ends

_MOST_TRIALS = 100
_PREFIX = re.compile(r"(?<!\w)[bfru]{1,2}\Z", re.IGNORECASE)  # of a string in Python


class _Cut(NamedTuple):
    """A quotation mark at which a string may end."""

    start: int
    end: int
    is_whole: bool  # no quotation is open within the string
    is_known: bool  # what follows is the end, or an argument or a tool that exists


class QuotedArguments:
    """Of one call of the tool `name`. Any fault, or any doubt where a value ends, is a `ValueError`."""

    def __init__(self, form: "Bracketed", text: str, tools: Signatures, name: str) -> None:
        self._form, self._text, self._tools, self._name = form, text, tools, name
        self._quotes, self._trials = (form.quote, '"', "'"), 0
        closing, assigns, tail = re.escape(form.closing), pattern(form.assigns), pieces(form.tail)
        named = "|".join(map(re.escape, tools.keys(name))) or "(?!)"
        quoted = f'(?:{re.escape(form.quote)}|")?' * (len(form.quote) > 1)
        # Up to the first marker, since the rest may be the end token.
        ending = "".join(tail[: next((place + 1 for place, each in enumerate(tail) if MARKER.match(each)), 0)])
        ending = pattern(ending) or r"\s*\Z"
        self._argument = re.compile(rf"\s*,\s*{quoted}([\w.$@-]+|{named}){quoted}{assigns}|\s+({named}){assigns}")
        self._next_call = re.compile(rf"\s*,?\s*{closing}[\s,;\[\]]*([\w.-]+){re.escape(form.head.rstrip()[-1])}")
        self._ends = re.compile(rf"\s*,?\s*{closing}(?:{ending}|\s*[\]<]|\s*\Z)")
        self._end = re.compile(f"{closing}{ending}")
        self._between = re.compile(closing + pattern(form.between) if form.between else "(?!)")
        self._head = re.compile(search_pattern(form.head))

    def read(self, place: int) -> Reading:
        return self._read(place, {})

    def _read(self, place: int, before: dict[str, Any]) -> Reading:
        """From the end of a value, or the start. A quoted string hands the rest of the call on."""
        text, arguments = self._text, dict(before)
        reader = Literals(text, place, self._form.quote)
        while reader.takes(",") or not reader.takes(self._form.closing):
            if reader.takes(self._form.closing):
                break
            key = reader.key()
            is_stray = key in arguments or not self._tools.takes(self._name, key)
            follows_text = any(isinstance(value, str) for value in arguments.values())
            if is_stray and follows_text and any(quote in text[reader.place :] for quote in self._quotes):
                raise stray(key, key in arguments)
            if quote := next(filter(reader.takes, self._quotes), None):
                return self._read_string(key, quote, reader.place, arguments)
            arguments[key] = reader.value()
        if self._is_early(reader.place - len(self._form.closing)):
            raise ValueError("it goes on after its closing bracket")
        return arguments, reader.place

    def _read_string(self, key: str, quote: str, start: int, before: dict[str, Any]) -> Reading:
        text = self._text

        def ending_at(cut: _Cut) -> Reading:
            value = text[start : cut.start]
            if quote in value and self._tools.is_json(self._name, key):
                raise ValueError(f"{key} holds {quote}, and may be part of a value before it")
            return self._read(cut.end, before | {key: value})

        if (end := self._escaped_end(quote, start)) is not None:
            return self._read(end + 1, before | {key: unescaped(text[start:end], quote)})
        cuts: list[_Cut] = []
        for cut in self._cuts(quote, start):
            cuts.append(cut)
            if cut.is_whole:
                break
        if not cuts or not (cuts[-1].is_whole or self._may_stay_open(start, cuts[0])):
            raise ValueError(f"the value of {key} is not closed")
        if len(cuts) == 1 or not cuts[-1].is_whole:
            return ending_at(cuts[0])

        readings = [ending_at(cuts[-1])]
        for cut in cuts[:-1]:
            self._trials += cut.is_known
            if cut.is_known and self._trials <= _MOST_TRIALS:
                with contextlib.suppress(ValueError):
                    readings.append(ending_at(cut))
        complete = [each for each in readings if not self._tools.missing(self._name, each[0])] or readings
        if len(complete) > 1 or self._trials > _MOST_TRIALS:
            raise ValueError(f"it is not clear at which {quote} the value of {key} ends")
        return complete[0]

    def _escaped_end(self, quote: str, start: int) -> int | None:
        """Where the string ends, if the model has escaped each quotation mark in it all the same."""
        if len(quote) > 1:
            return None
        body = re.compile(rf"((?:\\.|[^\\{quote}])*){quote}", re.DOTALL).match(self._text, start)
        return body.end(1) if body and quote in body[1] and self._follower(body.end()) is not None else None

    def _cuts(self, quote: str, start: int) -> Iterator[_Cut]:
        is_open = False
        for mark in re.compile(re.escape(quote)).finditer(self._text, start):
            if (is_known := self._follower(mark.end())) is not None:
                yield _Cut(mark.start(), mark.end(), not is_open, is_known)
            before = self._text[max(mark.start() - 3, start) : mark.start()]
            is_open = _leaves_open(is_open, before, self._text[mark.end() : mark.end() + 1])

    def _follower(self, place: int) -> bool | None:
        """`None` if the call cannot go on from here. Otherwise, whether the tools know what it goes on with."""
        if argument := self._argument.match(self._text, place):
            return self._tools.takes(self._name, argument[1] or argument[2])
        if call := self._next_call.match(self._text, place):
            return call[1] in self._tools
        if self._ends.match(self._text, place) and not self._is_early(self._text.index(self._form.closing, place)):
            return True
        return None

    def _is_early(self, closing: int) -> bool:
        """Whether the calls end once more after this bracket, though no other has begun."""
        if self._between.match(self._text, closing) or not (end := self._end.search(self._text, closing + 1)):
            return False
        return self._head.search(self._text, closing, end.start()) is None

    def _may_stay_open(self, start: int, cut: _Cut) -> bool:
        """A quotation that is never closed is part of the value, unless the reply may have been cut off within it."""
        return bool(self._end.search(self._text, cut.end)) and not self._head.search(self._text, start, cut.start)


def _leaves_open(was_open: bool, before: str, after: str) -> bool:
    """Whether a quotation is open after a mark that has these characters around it."""
    if before[-1:].isalnum() and (was_open or not _PREFIX.search(before)):
        return was_open and after.isalnum()  # an apostrophe, or a mark that closes
    return not was_open or (before[-1:] in tuple("([{=:") and after.isalnum())
