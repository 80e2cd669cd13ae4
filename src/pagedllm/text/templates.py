"""What a chat template does, found by running it on made-up conversations."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

_USER = {"role": "user", "content": "QUESTION"}
_SYSTEM = {"role": "system", "content": "ORDERS"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "some_tool",
        "description": "Does something.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "some_tool", "arguments": {"key": "VALUE"}}}
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")


class Template:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._arguments = {key: value for key, value in arguments.items() if key != "continue_final_message"}

    def shows_system(self) -> bool:
        return "ORDERS" in self.render([_SYSTEM, _USER])

    def written_call(self) -> str | None:
        """How the template writes a call of a tool; `None` unless it shows both tools and calls."""
        asked = self.render([_USER], tools=[_TOOL])
        called = self.render([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], tools=[_TOOL])
        return called.rpartition("QUESTION")[2] if "some_tool" in asked and "VALUE" in called else None

    def shows_several_calls(self) -> bool:
        """Llama 3's rejects a turn with two calls, and GPT-OSS's leaves out the second."""
        other = {**_CALL, "id": "jklmnopqr", "function": {"name": "some_tool", "arguments": {"key": "OTHER"}}}
        called = self.render(
            [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL, other]}], tools=[_TOOL]
        )
        return "VALUE" in called and "OTHER" in called

    def wrote(self, text: str) -> bool:
        """Whether `text` opens as this template's output does, and ends a turn as it does."""
        bos = self._tokenizer.bos_token or ""
        for messages in ([_USER], [_SYSTEM, _USER]):
            before, _, after = self.render(messages, add_generation_prompt=True).partition("QUESTION")
            opener, closer = _MARKER.search(before.removeprefix(bos)), _MARKER.search(after)
            if (
                opener
                and closer
                and closer[0] in text
                and text.lstrip().removeprefix(bos).lstrip().startswith(opener[0])
            ):
                return True
        return False

    def render(self, messages: list[Any], **more: Any) -> str:
        """What the template writes for messages whose contents are strings; "" if it rejects them."""
        arguments = {**self._arguments, "add_generation_prompt": False, **more}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except (TemplateError, TypeError, ValueError):
            return ""
