"""All that is known of how one tokenizer's model replies. It is learned once for each chat template."""

import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, ref

from pagedllm.text.chat.templates import Template
from pagedllm.text.forms.call_learning import as_message, learn_calls, writes_calls
from pagedllm.text.forms.calls import HERMES, CallForm
from pagedllm.text.forms.markers import CALL_ID, MARKER, NAME, QUESTION
from pagedllm.text.forms.signatures import Signatures
from pagedllm.text.forms.turn import REASONING_KEYS, Turn, learn_turn, opened

_USER = {"role": "user", "content": QUESTION}
_PARAMETERS = {"type": "object", "properties": {"key_a": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": NAME, "description": "Does something.", "parameters": _PARAMETERS}}
# The variables that templates have for thinking, each with its value for on and for off.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("thinking", "chat"),
    "reasoning_effort": ("high", "none"),
}
_MOST_KEPT = 16

_forms: WeakKeyDictionary[Any, dict[object, "Form"]] = WeakKeyDictionary()


def form_of(tokenizer: Any, template: str | None = None) -> "Form":
    """For `template`, or else the tokenizer's own."""
    kept = _forms.setdefault(tokenizer, {})
    added = tokenizer.added_tokens_decoder
    key = template, str(tokenizer.chat_template), repr(getattr(tokenizer, "response_template", None)), len(added)
    if (form := kept.get(key)) is None:
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        form = kept[key] = Form(tokenizer, template)
    return form


class Form:
    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self._tokenizer = ref(tokenizer)  # the tokenizer keeps its forms alive
        self._arguments = {} if template is None else {"chat_template": template}
        self._source = str(template or tokenizer.chat_template or "")
        self.added = {added.content: token for token, added in tokenizer.added_tokens_decoder.items()}
        self.special = {
            token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        self.fields: Mapping[str, Any] = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})

    @cached_property
    def switch(self) -> tuple[str, Any, Any] | None:
        """The template's variable for thinking, and its values for on and off."""
        for name, values in _SWITCHES.items():
            # An effort that the template does not know would only be printed.
            if name in self._source and (
                name != "reasoning_effort" or re.search(f"['\"]{values[1]}['\"]", self._source)
            ):
                on, off = (self._render([_USER], add_generation_prompt=True, **{name: value}) for value in values)
                if on and off and on != off and not opened(off):
                    return name, *values
        return None

    @cached_property
    def turn(self) -> Turn:
        stated: Any = next((self.fields[key] for key in REASONING_KEYS if key in self.fields), {})
        opens, closes = stated.get("open"), stated.get("close")
        known = (opens.strip(), closes.strip()) if isinstance(opens, str) and isinstance(closes, str) else None
        (call,) = as_message([(NAME, {"key_a": "A"})])["tool_calls"]
        return learn_turn(self._write, call, known, [*self.added, *MARKER.findall(self._source)])

    @property
    def always_thinks(self) -> bool:
        """For a template with no switch: its prompt opens the reasoning, or each reply starts by choosing a channel."""
        return bool(self.turn.opens) and (
            bool(self.turn.answers) or self._write(None).rstrip().endswith(self.turn.opens)
        )

    @cached_property
    def own_calls(self) -> CallForm | None:
        """The form in which the template writes calls, if that has been learned."""
        return learn_calls(self._write, self.turn)

    @cached_property
    def keeps_calls(self) -> bool:
        """Whether calls in the history go to the template as they are. Otherwise they are written as Hermes' are."""
        return self.own_calls is not None or ("tool_calls" in self.fields and writes_calls(self._write))

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template describes the tools, and asks for a form of call that can be read."""
        asked = self._render([_USER], tools=[_TOOL])
        if NAME in asked and (self.keeps_calls or (HERMES.head.strip() in asked and not writes_calls(self._write))):
            return True
        if NAME in asked or (writes_calls(self._write) and not self.keeps_calls):
            warnings.warn(
                "pagedllm could not learn this model's form of tool call from its chat template. It will describe "
                "tools in a system message, ask for calls as JSON in <tool_call> tags, and read only those. To use the "
                "model's own form, give its tokenizer a response_template.",
                stacklevel=2,
            )
        return False

    @cached_property
    def takes_results(self) -> bool:
        result = {"role": "tool", "tool_call_id": CALL_ID, "name": NAME, "content": "RESULT"}
        asked = {"role": "assistant", **as_message([(NAME, {})], bool(self.own_calls and self.own_calls.as_text))}
        return "RESULT" in self._render([_USER, asked, result], tools=[_TOOL])

    @property
    def calls(self) -> CallForm:
        return self.own_calls or HERMES

    def needs_response_template(self, has_tools: bool) -> bool:
        """Whether the tokenizer's own description of a reply says more than has been learned."""
        return (has_tools and "tool_calls" in self.fields and self.own_calls is None) or (
            any(key in self.fields for key in REASONING_KEYS) and not self.turn.opens
        )

    def example(self) -> str:
        """A call as the model should write it."""
        calls = [("tool_name", {"argument_name": "value"})]
        written = self.turn.without_preamble(self._write(as_message(calls, self.calls.as_text)))
        return written[: self.calls.closed_at(written, self.calls.read(written, Signatures())[1])].strip()

    def _write(self, reply: Mapping[str, Any] | None) -> str:
        more = {self.switch[0]: self.switch[1]} if self.switch else {}
        if reply is None:
            return self._render([_USER], add_generation_prompt=True, **more).rpartition(QUESTION)[2]
        tools = [_TOOL] if "tool_calls" in reply else None
        return self._render([_USER, {"role": "assistant", **reply}], tools=tools, **more).rpartition(QUESTION)[2]

    def _render(self, messages: list[Any], **more: Any) -> str:
        return Template(self._tokenizer(), self._arguments).render(messages, **more) if self._source else ""
