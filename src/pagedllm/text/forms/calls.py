"""The four ways in which models write a call of a tool. A template supplies the delimiters."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pagedllm.text.forms.markers import CALL_ID, MARKER, NAME, any_of, pattern, pieces
from pagedllm.text.forms.quotes import QuotedArguments
from pagedllm.text.forms.signatures import Signatures
from pagedllm.text.forms.tags import TaggedArguments
from pagedllm.text.forms.values import JSON, Literals

Call = tuple[str, dict[str, Any]]
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """A turn's calls are `head`, a body, then `between` and a body for each further one, and `tail`."""

    head: str
    between: str | None  # `None` if the template takes one call a turn
    tail: str
    as_text: bool = False  # the template takes a call's arguments as JSON text

    @property
    def is_marked(self) -> bool:
        """Whether a marker tells a call from an answer. Otherwise only the start of a reply can be one."""
        return self.head.lstrip().startswith(("<", "[")) and self.head.strip() != "["

    @property
    def is_raw(self) -> bool:
        """Whether it writes strings as they are, so that one may spell the form's own markers."""
        return False

    def starts(self, names: Sequence[str]) -> list[str]:
        """How a call of one of these tools begins."""
        first = pieces(self.head)[0]
        if self.is_marked:
            return [first.partition(NAME)[0]]
        if first.startswith(NAME):
            return [name + self.head.strip()[len(NAME) :] for name in names]
        return [first.partition(NAME)[0]]

    def read(self, text: str, tools: Signatures) -> tuple[list[Call], int, str]:
        """The calls that `text` starts with, where the last body ends, and any fault of the call after it."""
        calls: list[Call] = []
        place, glue = 0, self._first()
        while head := re.compile(glue).match(text, place):
            try:
                found, end = self._body(text, head, tools)
            except (RecursionError, ValueError) as error:
                return calls, place, str(error)
            calls, place = [*calls, found], end
            between = pattern(self.between or "")
            glue = between if between and re.compile(between).match(text, place) else self._again()
            if not self._continues(text, place, glue):
                break
        return calls, place, "" if calls else "it does not begin as a call does"

    def closed_at(self, text: str, place: int) -> int:
        """Where the tail ends that follows a body, as far as it has been written."""
        tail = re.compile(self._last()).match(text, place)
        return tail.end() if tail else place

    def _last(self) -> str:
        return any_of(self.tail)

    def _first(self) -> str:
        return pattern(self.head)

    def _again(self) -> str:
        return f"{self._last()}[\\s;]*{self._first()}"

    def _continues(self, text: str, place: int, glue: str) -> bool:
        return True

    def _body(self, text: str, head: re.Match[str], tools: Signatures) -> tuple[Call, int]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Objects(CallForm):
    """`{"name": ..., "arguments": {...}}`."""

    key: str = "arguments"

    def starts(self, names: Sequence[str]) -> list[str]:
        if self.head.strip(" \n["):
            return super().starts(names)
        return [f'{start}"{key}"' for key in ("name", "type") for start in ("{", "[{", "{ ", "{\n  ", "{\n    ")]

    def _first(self) -> str:
        return pattern(self.head.rstrip().removesuffix("[")) + r"\s*\[?"

    def _again(self) -> str:
        return rf"(?:{super()._again()}|\s*,?)(?=\s*\{{)"

    def _last(self) -> str:
        return rf"(?:\s*\])?{super()._last()}"

    def _continues(self, text: str, place: int, glue: str) -> bool:
        return re.compile(glue + r"\s*\{").match(text, place) is not None

    def _body(self, text: str, head: re.Match[str], tools: Signatures) -> tuple[Call, int]:
        value, end = _json_at(text, head.end())
        return self.call_in(value), end

    def call_in(self, value: Any) -> Call:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("it names no tool")
        if extra := function.keys() - {"name", "id", "type", self.key, *_ARGUMENT_KEYS}:
            raise ValueError(f"{', '.join(sorted(extra))} stands beside its arguments")
        given: Any = next((function[key] for key in (self.key, *_ARGUMENT_KEYS) if key in function), {})
        return function["name"], _arguments(given)


@dataclass(frozen=True, kw_only=True)
class Named(CallForm):
    """The name is in `head`, and the arguments follow as JSON."""

    def starts(self, names: Sequence[str]) -> list[str]:
        return super().starts(names) + ([self._label] if self._label else [])

    @property
    def _label(self) -> str:
        """The marker of a label after the name. Models put a label before the name as readily."""
        label = re.match(rf"({MARKER.pattern})\w+", self.head.partition(NAME)[2])
        return "" if self.is_marked or label is None or CALL_ID in label[0] else label[1]

    def _first(self) -> str:
        before, _, after = self.head.partition(NAME)
        label = rf"(?:{pattern(self._label)}\w+)?" if self._label else ""
        # Only the last marker before the arguments is sure to be there.
        return f'{label}{pattern(before + NAME)}[^{{"]{{0,99}}?{pattern(pieces(after)[-1])}'

    def _body(self, text: str, head: re.Match[str], tools: Signatures) -> tuple[Call, int]:
        value, end = _json_at(text, head.end())
        return (head[1], _arguments(value)), end


@dataclass(frozen=True, kw_only=True)
class Bracketed(CallForm):
    """`name(key=value, ...)`, with any brackets and quotation marks. `head` ends with the opening bracket."""

    assigns: str
    separator: str
    closing: str
    quote: str
    escapes: bool

    @property
    def is_raw(self) -> bool:
        return not self.escapes

    def _body(self, text: str, head: re.Match[str], tools: Signatures) -> tuple[Call, int]:
        if self.escapes or tools.are_enforced:  # a grammar's strings are JSON's
            reader = Literals(text, head.end(), self.quote)
            return (head[1], reader.members(self.closing)), reader.place
        arguments, end = QuotedArguments(self, text, tools, head[1]).read(head.end())
        return (head[1], arguments), end


@dataclass(frozen=True, kw_only=True)
class Tagged(CallForm):
    """Each key and value lies between tags. Only the tool's schema says whether `2` is a number or a string."""

    before_key: str
    before_string: str
    before_other: str  # it differs where the tag itself says which kind the value is
    after_value: str

    @property
    def is_raw(self) -> bool:
        return True

    def _body(self, text: str, head: re.Match[str], tools: Signatures) -> tuple[Call, int]:
        arguments, end = TaggedArguments(self, text, tools, head[1]).read(head.end())
        return (head[1], arguments), end


HERMES = Objects(head="<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", tail="\n</tool_call>")
BARE = Objects(head="", between=None, tail="")


def _json_at(text: str, place: int) -> tuple[Any, int]:
    return JSON.raw_decode(text, len(text) - len(text[place:].lstrip()))


def _arguments(given: Any) -> dict[str, Any]:
    """Models that were trained on OpenAI's logs write them as a string."""
    arguments = JSON.decode(given or "{}") if isinstance(given, str) else {} if given is None else given
    if not isinstance(arguments, dict):
        raise ValueError(f"its arguments are not an object, but {json.dumps(arguments)[:40]}")
    return arguments
