"""Parting an answer, as it grows, into text and calls of tools."""

import json
import re
import uuid
from typing import Any, Protocol

from pagedllm.outputs import ToolCall
from pagedllm.text.detokenizer import overlap
from pagedllm.text.tools import Offer

_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
_MARKERS = (*_OPENERS, "</tool_call>", "[ARGS]", "[CALL_ID]")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_BARE_STARTS = ('{"name"', '{"type"', '[{"name"')
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")  # Mistral's newer form
_AFTER_CALL = re.compile(r"\s*(?:</tool_call>|;)?\s*")
_json = json.JSONDecoder(strict=False)  # models put raw line breaks in strings


class CallReader(Protocol):
    """No call is ever part of the text, and what cannot be read as a call stays in it."""

    special: dict[int, str]  # the special tokens that it needs to see
    calls: list[ToolCall]  # once it has finished

    def read(self, text: str) -> str: ...

    def finish(self, truncated: bool) -> str: ...


def call_reader(tokenizer: Any, offer: Offer, prompt: str) -> CallReader:
    # A forced call is in the form of our grammar.
    if _describes_calls(tokenizer) and not offer.forced:
        return _TemplateReader(tokenizer, offer, prompt)
    return _CommonReader(tokenizer, offer)


def can_read(tokenizer: Any, written_call: str) -> bool:
    """Whether a call in the form of the chat template's `written_call` would be found in an answer."""
    starts = [opener.end() for opener in _OPENER.finditer(written_call)]
    starts += [written_call.find(start) for start in _BARE_STARTS if start in written_call]
    calls = [call for start in starts if (found := _calls_at(written_call[start:])) for call in found[0]]
    return _describes_calls(tokenizer) or any(call.arguments for call in calls)


def _describes_calls(tokenizer: Any) -> bool:
    return "tool_calls" in (getattr(tokenizer, "response_template", None) or {}).get("fields", ())


class _CommonReader:
    """The forms of Hermes, Llama and Mistral."""

    def __init__(self, tokenizer: Any, offer: Offer) -> None:
        self.special = {token: text for token, text in _special_tokens(tokenizer).items() if text in _MARKERS}
        self.calls: list[ToolCall] = []
        self._names = offer.names
        self._held = ""
        self._at_start = True

    def read(self, text: str) -> str:
        held = self._held + text
        if self._at_start and any(
            start.startswith("".join(held[:200].split())[: len(start)]) for start in _BARE_STARTS
        ):
            end = 0
        elif opener := _OPENER.search(held):
            end = opener.start()
        else:
            end = len(held) - max(overlap(held, opener) for opener in _OPENERS)
        ready = held[:end].rstrip()  # the gap before a call is not text
        self._held = held[len(ready) :]
        self._at_start &= not ready
        return ready

    def finish(self, truncated: bool) -> str:
        rest, text = self._held, ""
        # Without a marker, only a known name tells a call from an answer in JSON.
        while self._at_start and (found := _calls_at(rest)) and all(call.name in self._names for call in found[0]):
            self.calls += found[0]
            rest = found[1]
        while opener := _OPENER.search(rest):
            if not (found := _calls_at(rest[opener.end() :])):
                text, rest = text + rest[: opener.end()], rest[opener.end() :]
                continue
            text += rest[: opener.start()]
            while found:
                self.calls += found[0]
                rest = found[1]
                found = _calls_at(rest)
        return (text + rest).rstrip() if self.calls else text + rest


class _TemplateReader:
    """The form that the tokenizer's response template describes. Only its content field is text."""

    def __init__(self, tokenizer: Any, offer: Offer, prompt: str) -> None:
        self.special = _special_tokens(tokenizer)
        self.calls: list[ToolCall] = []
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=offer.schemas)
        self._open_call = ""
        self._gap: str | None = None  # whitespace since the last text; None before the first

    def read(self, text: str) -> str:
        if self._parser is None:
            return self._visible(text)
        try:
            return self._take(self._parser.feed(text))
        except (KeyError, TypeError, ValueError):
            self._parser = None
            return self._visible(self._open_call + text)

    def finish(self, truncated: bool) -> str:
        if self._parser is None:
            return ""
        if not (truncated and self._open_call):  # half a call may parse, with half its arguments
            try:
                return self._take(self._parser.finalize()[1])
            except (KeyError, TypeError, ValueError):
                pass
        return self._visible(self._open_call)

    def _take(self, events: list[dict[str, Any]]) -> str:
        text = ""
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "content":
                    text += event["text"]
                case "region_chunk", "tool_calls":
                    self._open_call += event["text"]
                case "region_close", "tool_calls":
                    calls = _as_calls(event["value"])
                    self.calls += calls
                    text += "" if calls else self._open_call
                    self._open_call = ""
        return self._visible(text)

    def _visible(self, text: str) -> str:
        for special in self.special.values():
            text = text.replace(special, "")
        text = text.lstrip() if self._gap is None else self._gap + text
        ready = text.rstrip()
        if text:
            self._gap = text[len(ready) :]
        return ready


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def _calls_at(text: str) -> tuple[list[ToolCall], str] | None:
    """The calls that `text` starts with, and the rest of it."""
    named = _NAME_FIRST.match(text)
    text = text[named.end() if named else 0 :].lstrip()
    try:
        value, end = _json.raw_decode(text)
    except (RecursionError, ValueError):
        return None
    calls = _as_calls({"name": named[1], "arguments": value} if named else value)
    return (calls, _AFTER_CALL.sub("", text[end:], count=1)) if calls else None


def _as_calls(value: Any) -> list[ToolCall]:
    """All the calls in a parsed value, or none if any part is not one."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return []
        if function.keys() - {"name", "arguments", "parameters", "id", "type"}:
            return []  # arguments beside the name would be lost
        arguments = function.get("arguments", function.get("parameters", {}))
        if not isinstance(arguments, dict):
            return []
        calls.append(ToolCall(uuid.uuid4().hex[:9], function["name"], arguments))  # Mistral insists on nine
    return calls
