"""From LangChain's messages to those of a chat template."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage

from pagedllm import InvalidRequestError

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
# Calls are also in `tool_calls`, and a model is not shown the reasoning of earlier turns.
_UNSPOKEN = {"tool_call", "tool_call_chunk", "tool_use", "reasoning", "thinking"}


class Turns(str):
    """A chat prompt as text that remembers its roles, since `BaseLLM` passes only strings along."""

    messages: list[dict[str, Any]]


def to_dicts(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    turns = []
    called: dict[str | None, str] = {}
    for message in messages:
        turn: dict[str, Any] = {"role": _role(message), "content": _text(message)}
        if message.name:
            turn["name"] = message.name
        if isinstance(message, AIMessage) and message.tool_calls:
            called |= {call["id"]: call["name"] for call in message.tool_calls}
            turn["tool_calls"] = [
                {"type": "function", "id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}
                for call in message.tool_calls
            ]
        if isinstance(message, ToolMessage):
            turn["tool_call_id"] = message.tool_call_id
            if message.tool_call_id in called:
                turn.setdefault("name", called[message.tool_call_id])
        turns.append(turn)
    return turns


def with_instruction(turns: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    """It opens the last user turn: a batch shares it as a prefix, and the template's system prompt stays."""
    if turns and turns[-1]["role"] == "user":
        return [*turns[:-1], {**turns[-1], "content": f"{instruction}\n\n{turns[-1]['content']}"}]
    return [*turns, {"role": "user", "content": instruction}]


def _role(message: BaseMessage) -> str:
    if isinstance(message, ChatMessage):
        return message.role
    for kind, role in _ROLES.items():
        if isinstance(message, kind):
            return role
    raise InvalidRequestError(f"A chat template has no role for a {type(message).__name__}.")


def _text(message: BaseMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    parts = []
    for block in message.content:
        if isinstance(block, str):
            parts.append(block)
        elif block.get("type") in ("text", "text-plain") and isinstance(block.get("text"), str):
            parts.append(block["text"])
        elif block.get("type") not in _UNSPOKEN:
            raise InvalidRequestError(f"The model reads only text, but a message has a {block.get('type')!r} block.")
    return "\n".join(parts)
