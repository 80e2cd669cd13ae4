"""Tools, calls and results as ordinary messages, for a chat template that would leave them out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pagedllm.text.tools import Offer

_ORDERS = (
    "You can use these tools:\n{tools}\n"
    "To use one, reply in this form, and its result will be sent to you:\n"
    '<tool_call>\n{{"name": "tool name", "arguments": {{"argument name": "value"}}}}\n</tool_call>'
)


def spell_out(messages: Sequence[Mapping[str, Any]], offer: Offer | None, has_system: bool) -> list[Mapping[str, Any]]:
    plain: list[Mapping[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message.get('content')}\n</tool_response>"
            # Some templates insist that the roles alternate.
            earlier = f"{plain.pop()['content']}\n" if before.get("role") == "tool" else ""
            plain.append({"role": "user", "content": earlier + result})
        elif "tool_calls" in message:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
        else:
            plain.append(message)
    if offer is None:
        return plain

    orders = _ORDERS.format(tools="\n".join(_json(schema["function"]) for schema in offer.schemas))
    first, *rest = plain
    if first["role"] == "system":
        return [{**first, "content": f"{first.get('content')}\n\n{orders}"}, *rest]
    if has_system:
        return [{"role": "system", "content": orders}, *plain]
    return [{**first, "content": f"{orders}\n\n{first.get('content')}"}, *rest]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
