"""What a chat template does, found by running it on made-up conversations."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from jinja2 import TemplateError

from pagedllm.text.chat.content import with_parts

Messages = Sequence[Mapping[str, Any]]
Fact = TypeVar("Fact")

TEMPLATE_ERRORS = (RecursionError, TemplateError, TypeError, ValueError)

_SYSTEM = {"role": "system", "content": "ORDERS"}
_USER = {"role": "user", "content": "QUESTION"}
_ASSISTANT = {"role": "assistant", "content": "ANSWER"}
_NEXT_USER = {"role": "user", "content": "FOLLOWUP"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "some_tool",
        "description": "Does something.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_CALL = {"type": "function", "function": {"name": "some_tool", "arguments": {"key": "VALUE"}}}
_SHORT_ID = "abcdefghi"
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")

_PER_CHAT = ("add_generation_prompt", "continue_final_message", "documents", "tools")
_MOST_TEMPLATES = 64  # for each tokenizer; other arguments make another template
_learned: WeakKeyDictionary[Any, dict[tuple[str, str], dict[str, Any]]] = WeakKeyDictionary()


def _once(learn: Callable[["Template"], Fact]) -> Callable[["Template"], Fact]:
    @wraps(learn)
    def recall(template: "Template") -> Fact:
        if learn.__name__ not in template.facts:
            template.facts[learn.__name__] = learn(template)
        return cast(Fact, template.facts[learn.__name__])

    return recall


class Template:
    """Cheap to make: `facts` is shared by all that have the same tokenizer, source and arguments."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._arguments = {key: value for key, value in arguments.items() if key not in _PER_CHAT}
        source = arguments.get("chat_template") or tokenizer.chat_template or ""
        if isinstance(named := tokenizer.chat_template, Mapping):
            source = named.get(source, source) if isinstance(source, str) else "\n".join(named.values())
        self.source = str(source)
        known, key = _learned.setdefault(tokenizer, {}), (self.source, repr(self._arguments))
        if key not in known and len(known) >= _MOST_TEMPLATES:
            known.clear()
        self.facts = known.setdefault(key, {})

    def render(self, messages: Messages, **more: Any) -> str:
        """What the template writes for messages whose contents are strings; "" if it rejects them."""
        return self._apply(self.shaped(messages), **more)

    def shaped(self, messages: Messages) -> Messages:
        """The messages with their contents as strings or as lists of parts, whichever the template reads."""
        messages = list(map(with_parts, messages))
        return _in_parts(messages) if self._wants_parts() else messages

    @_once
    def reads_parts(self) -> bool:
        text = self._apply(_in_parts([_USER]))
        return "QUESTION" in text and repr("QUESTION") not in text

    @_once
    def shows_user(self) -> bool:
        return "QUESTION" in self.render([_USER])

    @_once
    def shows_system(self) -> bool:
        """Some templates reject a system message, and some leave it out."""
        return "ORDERS" in self.render([_SYSTEM, _USER])

    @_once
    def needs_ids(self) -> bool:
        return "RESULT" in self._with_result(_SHORT_ID) and "RESULT" not in self._with_result(None)

    @_once
    def needs_short_ids(self) -> bool:
        """Mistral's rejects an id that does not have nine characters."""
        return "RESULT" in self._with_result(_SHORT_ID) and "RESULT" not in self._with_result("call_0123456789abcdef")

    @_once
    def samples(self) -> str:
        """Turns of every kind, for the markers that the source puts together from pieces."""
        chat = self.render([_USER, _ASSISTANT, _NEXT_USER], add_generation_prompt=True)
        return "\n".join([chat, self.render([_SYSTEM, _USER]), self._with_result(_SHORT_ID)])

    def turn_markers(self, find: Callable[[str], list[str]]) -> set[str]:
        """Those of the markers that `find` finds in a text which end an assistant's turn or open another role's."""
        between = self.render([_USER, _ASSISTANT, _NEXT_USER]).partition("ANSWER")[2].rpartition("FOLLOWUP")[0]
        system = self.render([_SYSTEM, _USER]).rpartition("ORDERS")[0]
        result = self._with_result(_SHORT_ID).partition("VALUE")[2].rpartition("RESULT")[0]
        call = self.render([_USER, _calling(_SHORT_ID)], tools=[_TOOL]).partition("QUESTION")[2]
        return {*find(between), *find(system)[-1:], *(set(find(result)) - set(find(call)))}

    def wrote(self, text: str) -> bool:
        """Whether `text` opens as this template's output does, and ends a turn as it does."""
        start = text.lstrip().removeprefix(self.tokenizer.bos_token or "").lstrip()
        return any(start.startswith(opener) and closer in text for opener, closer in self._openers_and_closers())

    @_once
    def _openers_and_closers(self) -> list[tuple[str, str]]:
        pairs = []
        for messages in ([_USER], [_SYSTEM, _USER]):
            before, _, after = self.render(messages, add_generation_prompt=True).partition("QUESTION")
            opener, closer = _MARKER.search(before.removeprefix(self.tokenizer.bos_token or "")), _MARKER.search(after)
            if opener and closer:
                pairs.append((opener[0], closer[0]))
        return pairs

    @_once
    def _wants_parts(self) -> bool:
        def shown(shape: Callable[[Messages], Messages]) -> int:
            chats = ([_USER], [_SYSTEM, _USER], [_USER, _ASSISTANT])
            texts = [(chat, self._apply(shape(chat))) for chat in chats]
            # A template that reads strings may print a list, with its quotes.
            return sum(m["content"] in text and repr(m["content"]) not in text for chat, text in texts for m in chat)

        return shown(_in_parts) > shown(list)

    def _with_result(self, call_id: str | None) -> str:
        result = {"role": "tool", "name": "some_tool", "content": "RESULT"}
        return self.render(
            [_USER, _calling(call_id), result | ({"tool_call_id": call_id} if call_id else {})], tools=[_TOOL]
        )

    def _apply(self, messages: Messages, **more: Any) -> str:
        arguments = {**self._arguments, "add_generation_prompt": False, **more}
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments))
        except TEMPLATE_ERRORS:
            return ""


def _calling(call_id: str | None) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [_CALL | ({"id": call_id} if call_id else {})]}


def _in_parts(messages: Messages) -> Messages:
    return [
        {**message, "content": [{"type": "text", "text": text}]}
        if isinstance(text := message.get("content"), str)
        else message
        for message in messages
    ]
