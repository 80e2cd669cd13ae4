"""Tools, calls and results as ordinary messages, for a chat template that would leave them out."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pagedllm.text.tools import Offer

_ORDERS = (
    "You can use these tools:\n{tools}\n"
    "To use one, reply in this form, and its result will be sent to you:\n"
    '<tool_call>\n{{"name": "tool name", "arguments": {{"argument name": "value"}}}}\n</tool_call>'
)
_QUESTION_CHARACTERS = 400  # a long turn is mostly context, and ends in its question


def spell_out(messages: Sequence[Mapping[str, Any]], offer: Offer | None, has_system: bool) -> list[Mapping[str, Any]]:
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
            plain += map(_with_written_calls, run)
            question = str(plain[-1].get("content")) if role == "user" else question
    if offer is None:
        return plain

    orders = _ORDERS.format(tools="\n".join(_json(schema["function"]) for schema in offer.schemas))
    first, *rest = plain
    if first["role"] == "system":
        return [{**first, "content": f"{first.get('content')}\n\n{orders}"}, *rest]
    if has_system:
        return [{"role": "system", "content": orders}, *plain]
    return [{**first, "content": f"{orders}\n\n{first.get('content')}"}, *rest]


def _with_written_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
