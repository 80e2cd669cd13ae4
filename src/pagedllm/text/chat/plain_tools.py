"""Tools, calls and results as ordinary messages, for a chat template that would leave them out."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pagedllm.text.chat.content import texts_of
from pagedllm.text.chat.tools import Offer

_ORDERS = (
    "You can use these tools:\n{tools}\nTo use one, reply in this form, and its result will be sent to you:\n{form}"
)
_EXAMPLE = '<tool_call>\n{"name": "tool name", "arguments": {"argument name": "value"}}\n</tool_call>'
_QUESTION_CHARACTERS = 400  # a long turn is mostly context, and ends in its question


def with_tools(messages: Sequence[Mapping[str, Any]], offer: Offer, example: str | None) -> list[Mapping[str, Any]]:
    """`example` is a call in the model's own form, if it has one."""
    tools = "\n".join(_json(schema["function"]) for schema in offer.schemas)
    orders = _ORDERS.format(tools=tools, form=example or _EXAMPLE)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first.get('content')}\n\n{orders}"}, *rest]
    return [{"role": "system", "content": orders}, *messages]


def with_plain_results(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    plain: list[Mapping[str, Any]] = []
    question = ""
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            # One turn, since some templates insist that the roles alternate. Given only a result, a model that
            # was not trained on tools repeats it, or repeats its call.
            results = [f"The tool's result is: {message.get('content')}" for message in run]
            ending = f"If that is enough, answer in plain words: {question[-_QUESTION_CHARACTERS:]}"
            plain.append({"role": "user", "content": "\n".join([*results, ending])})
        else:
            plain += run
            question = "\n".join(texts_of(str(plain[-1].get("content")))) if role == "user" else question
    return plain


def with_written_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
