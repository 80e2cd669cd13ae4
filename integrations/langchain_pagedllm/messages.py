"""From LangChain's messages to those of a chat template."""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage

from pagedllm import InvalidRequestError

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
# Calls and reasoning have fields of their own in a turn.
_UNSPOKEN = {"tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "reasoning", "thinking"}


class Turns(str):
    """A chat prompt as text that remembers its roles, since `BaseLLM` passes only strings along."""

    messages: list[dict[str, Any]]


def to_dicts(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    turns = []
    called: dict[str | None, str] = {}
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    for message in messages:
        turn: dict[str, Any] = {"role": _role(message), "content": _text(message)}
        if message.name:
            turn["name"] = message.name
        if isinstance(message, AIMessage):
            if reasoning := _reasoning(message):
                turn["reasoning"] = reasoning
            if calls := _calls(message, answered):
                turn["tool_calls"] = calls
                called |= {call["id"]: call["function"]["name"] for call in calls}
        if isinstance(message, ToolMessage):
            turn["tool_call_id"] = message.tool_call_id
            if message.tool_call_id in called:
                turn.setdefault("name", called[message.tool_call_id])
        turns.append(turn)
    return turns


def with_instruction(turns: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    """It opens the last user turn: a batch shares it as a prefix, and the template's system prompt stays."""
    last = len(turns) - 1
    # In an agent's loop it stays with the question. After a new user turn, templates drop the reasoning so far.
    while last > 0 and (turns[last]["role"] == "tool" or "tool_calls" in turns[last]):
        last -= 1
    if turns and turns[last]["role"] == "user":
        opened = {**turns[last], "content": f"{instruction}\n\n{turns[last]['content']}"}
        return [*turns[:last], opened, *turns[last + 1 :]]
    return [*turns, {"role": "user", "content": instruction}]


def _reasoning(message: AIMessage) -> str:
    thoughts = (block.get("reasoning") for block in message.content_blocks if block["type"] == "reasoning")
    return "\n".join(filter(None, thoughts))


def _calls(message: AIMessage, answered: Collection[str]) -> list[dict[str, Any]]:
    calls = [(call["id"], call["name"], call["args"]) for call in message.tool_calls]
    # An agent answers a malformed call with an error, and templates want a call before each result.
    calls += [(bad["id"], bad["name"] or "unknown", {}) for bad in message.invalid_tool_calls if bad["id"] in answered]
    return [{"type": "function", "id": id, "function": {"name": name, "arguments": args}} for id, name, args in calls]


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
