"""Giving a template the tools, calls and reasoning of a conversation in the way that it wants them."""

import json
from collections.abc import Mapping
from typing import Any

from pagedllm.checks import require
from pagedllm.errors import InvalidRequestError
from pagedllm.text.chat import plain_tools
from pagedllm.text.chat.tools import Offer, one_call_a_turn
from pagedllm.text.forms.form import Form, form_of
from pagedllm.text.forms.turn import REASONING_KEYS

Messages = list[Mapping[str, Any]]


def fit_to_template(
    tokenizer: Any, messages: Messages, offer: Offer | None, arguments: dict[str, Any], enable_thinking: bool | None
) -> tuple[Messages, Form]:
    """The messages, whose contents are strings, and the form of the reply. It adds to the template's `arguments`."""
    form = form_of(tokenizer, arguments.get("chat_template"))
    _switch_thinking(form, arguments, enable_thinking)
    messages = [_with_reasoning(form, message) for message in messages]
    if "tools" in arguments:  # for the template alone
        if offer is not None:
            raise InvalidRequestError("tools is given twice. Take it out of chat_template_kwargs.")
        return messages, form
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _with_calls(form, messages)
    if offer is not None and form.takes_tools:
        arguments["tools"] = offer.schemas
    elif offer is not None:
        messages = plain_tools.with_tools(messages, offer, form.example() if form.own_calls else None)
    return messages, form


def _switch_thinking(form: Form, arguments: dict[str, Any], wanted: bool | None) -> None:
    require(isinstance(wanted, bool | None), "enable_thinking", "True, False or None", wanted)
    if wanted is None:
        return
    if form.switch is not None:
        name, on, off = form.switch
        if arguments.setdefault(name, on if wanted else off) != (on if wanted else off):
            raise InvalidRequestError(f"enable_thinking is {wanted}, but chat_template_kwargs sets {name}. Give one.")
    elif wanted and not form.turn.opens:
        raise InvalidRequestError("enable_thinking is True, but this model's chat template knows no reasoning.")
    elif not wanted and form.always_thinks:
        raise InvalidRequestError("enable_thinking is False, but this model's chat template cannot turn thinking off.")


def _with_reasoning(form: Form, message: Mapping[str, Any]) -> Mapping[str, Any]:
    given = [key for key in REASONING_KEYS if message.get(key)]
    if not given or not form.turn.keys or set(given) & set(form.turn.keys):
        return message
    return {**message, form.turn.keys[0]: message[given[0]]}


def _with_calls(form: Form, messages: Messages) -> Messages:
    # A template that knows nothing of tools may print any role, but its model has not seen that one.
    if not ((form.keeps_calls or form.takes_tools) and form.takes_results):
        messages = plain_tools.with_plain_results(messages)
    if not form.keeps_calls:
        return list(map(plain_tools.with_written_calls, messages))
    if form.own_calls is None:
        return messages
    if form.own_calls.between is None:
        messages = one_call_a_turn(messages)
    return list(map(_with_text_arguments, messages)) if form.own_calls.as_text else messages


def _with_text_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = [
        {
            **call,
            "function": {
                **call["function"],
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            },
        }
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
