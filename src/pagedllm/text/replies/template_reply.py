"""Parting a reply as the tokenizer's own `response_template` says."""

from typing import Any

from pagedllm.text.chat.tools import Offer
from pagedllm.text.forms.calls import BARE
from pagedllm.text.forms.form import Form
from pagedllm.text.forms.turn import REASONING_KEYS
from pagedllm.text.replies.parts import Parts


class TemplateReader:
    def __init__(self, tokenizer: Any, form: Form, offer: Offer | None, prompt: str) -> None:
        self.special = form.special
        self._names = [] if offer is None else offer.names
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=offer and offer.schemas)
        self._ended = Parts()
        self._open_call = self._error = ""
        self._gaps: dict[str, str] = {}  # for each part that has begun, the whitespace since its last text

    def read(self, text: str) -> Parts:
        if self._error:
            self._open_call += text
            return Parts()
        try:
            return self._take(self._parser.feed(text))
        except (KeyError, TypeError, ValueError) as error:
            self._open_call, self._error = self._open_call + text, f"It is malformed: {error}."
            return Parts()

    def finish(self, text: str, truncated: bool) -> Parts:
        parts = self.read(text)
        if truncated and self._open_call:  # half a call may parse, with half its arguments
            self._error = self._error or "It was cut off."
        if not self._error:
            try:
                last = self._take(self._parser.finalize()[1])
                parts = Parts(parts.content + last.content, parts.reasoning + last.reasoning)
            except (KeyError, TypeError, ValueError) as error:
                self._error = f"It is malformed: {error}."
        if self._error and self._open_call:
            self._ended.add_invalid(self._open_call, self._error, self._names)
        return Parts(parts.content, parts.reasoning, self._ended.calls, self._ended.invalid)

    def _take(self, events: list[dict[str, Any]]) -> Parts:
        content = reasoning = ""
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "content":
                    content += event["text"]
                case "region_chunk", "tool_calls":
                    self._open_call += event["text"]
                case "region_chunk", name if name in REASONING_KEYS:
                    reasoning += event["text"]
                case "region_close", "tool_calls":
                    self._close_call(event["value"])
        return Parts(self._visible("content", content), self._visible("reasoning", reasoning))

    def _close_call(self, value: Any) -> None:
        try:
            self._ended.add_calls([BARE.call_in(item) for item in (value if isinstance(value, list) else [value])])
        except ValueError as error:
            self._ended.add_invalid(self._open_call, f"It is malformed: {error}.", self._names)
        self._open_call = ""

    def _visible(self, part: str, text: str) -> str:
        for special in self.special.values() if text else ():
            text = text.replace(special, "")
        text = self._gaps[part] + text if part in self._gaps else text.lstrip()
        ready = text.rstrip()
        if text:
            self._gaps[part] = text[len(ready) :]
        return ready
