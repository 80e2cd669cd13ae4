"""Meeting a template's demands on roles and call ids, and making sure that it leaves no message out."""

import hashlib
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from pagedllm.errors import InvalidRequestError
from pagedllm.text.chat.content import texts_of
from pagedllm.text.chat.templates import TEMPLATE_ERRORS, Messages, Template

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_TAG = re.compile(r"7305(\d{6})5037")  # digits, which no change of case or escaping alters


def write_turns(template: Template, name: str, messages: Messages, arguments: Mapping[str, Any]) -> str:
    """The prompt for messages whose contents are strings."""
    if any("tool_calls" in message for message in messages) and (template.needs_ids() or template.needs_short_ids()):
        messages = _with_ids(messages, template.needs_short_ids())
    if any(message["role"] == "system" for message in messages) and not template.shows_system():
        messages = _without_system(messages)
    try:
        text = str(template.tokenizer.apply_chat_template(template.shaped(messages), tokenize=False, **arguments))
    except TEMPLATE_ERRORS as error:
        raise InvalidRequestError(f"The chat template rejected {name}: {error}") from error

    lost = _lost(template, messages, arguments, text)
    # Some show a system message only in first place, and Mistral's only if a user has the last word.
    if any(messages[place]["role"] == "system" for place in lost):
        first_kept = messages[0]["role"] == "system" and 0 not in lost
        return write_turns(template, name, [*messages[:first_kept], *_without_system(messages[first_kept:])], arguments)
    if lost:
        message = messages[lost[0]]
        opening = " ".join(texts_of(message["content"]))[:40]
        raise InvalidRequestError(
            f"The chat template leaves out a message of {name}, so the model would never see it: the one with role "
            f"{message['role']!r} that begins {opening!r}. Give it a role that the template knows, "
            "or pass another chat_template."
        )
    return text


def _lost(template: Template, messages: Messages, arguments: Mapping[str, Any], text: str) -> list[int]:
    """The places of the messages that the template left out of `text`.

    Looking for their own words would not tell: a template may trim or escape them, and "a" is in any prompt. So the
    conversation is rendered again with a tag for each text.
    """
    roles = [message["role"] for message in messages]
    ordinary = roles in (["user"], ["system", "user"]) and not arguments.keys() & {"tools", "documents"}
    if ordinary and template.shows_user():
        return []
    # What an assistant says beside its calls is reasoning to many templates, which they drop on purpose.
    tags = {
        place: f"7305{place:06}5037"
        for place, message in enumerate(messages)
        if isinstance(message.get("content"), str) and message["content"].strip() and "tool_calls" not in message
    }
    tagged = [{**m, "content": tags[place]} if place in tags else m for place, m in enumerate(messages)]
    if not (shown := template.render(tagged, **{**arguments, "continue_final_message": False})):
        return [place for place in tags if any(own.strip() not in text for own in texts_of(messages[place]["content"]))]
    return sorted(tags.keys() - set(map(int, _TAG.findall(shown))))


def _without_system(messages: Messages) -> Messages:
    """A system message opens the user's turn that follows it, or else closes the one before, or else is one."""
    turns: list[Mapping[str, Any]] = []
    orders: list[str] = []
    for message in [*messages, None]:
        if message is not None and message["role"] == "system":
            orders += [str(message["content"])] if message.get("content") else []
            continue
        if orders and message is not None and message["role"] == "user":
            message = {**message, "content": "\n\n".join([*orders, str(message.get("content") or "")])}
        elif orders and turns and turns[-1]["role"] == "user":
            turns[-1] = {**turns[-1], "content": "\n\n".join([str(turns[-1].get("content") or ""), *orders])}
        elif orders:
            turns.append({"role": "user", "content": "\n\n".join(orders)})
        orders = []
        turns += [] if message is None else [message]
    return turns


def _with_ids(messages: Messages, short: bool) -> Messages:
    """A new id depends only on the old one, or on the call's place, so a longer conversation keeps the prefix."""

    def fitted(given: Any) -> Any:
        fits = not short or (isinstance(given, str) and _SHORT_ID.fullmatch(given))
        return given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    turns = []
    unanswered: deque[Any] = deque()  # a result without an id answers the first of them
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                {**call, "id": fitted(call.get("id") or f"call_{place}_{index}")}
                for index, call in enumerate(message["tool_calls"])
            ]
            message, unanswered = {**message, "tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            own = unanswered[0] if unanswered and not given else fitted(given or f"call_{place}")
            if own in unanswered:
                unanswered.remove(own)
            message = {**message, "tool_call_id": own}
        turns.append(message)
    return turns
