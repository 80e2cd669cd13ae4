"""From LangChain's messages to those of a chat template."""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage

from pagedllm import InvalidRequestError
from pagedllm.frameworks import LazyModel, as_content, image_of, is_image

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
        turn: dict[str, Any] = {"role": _role(message), "content": _content(message)}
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
        content, opening = turns[last]["content"], f"{instruction}\n\n"
        content = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
        return [*turns[:last], {**turns[last], "content": content}, *turns[last + 1 :]]
    return [*turns, {"role": "user", "content": instruction}]


def has_images(message: BaseMessage) -> bool:
    return not isinstance(message.content, str) and any(map(is_image, message.content))


def with_pinned_images(model: LazyModel, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """For a cache's key, which would otherwise hold a path, a URL or an object's address, and not the image."""

    def pinned(block: Any) -> Any:
        if not is_image(block):
            return block
        image = model.pinned(_image(block))
        return {"type": "image", "image": image, "digest": image.digest}

    return [
        message.model_copy(update={"content": list(map(pinned, message.content))}) if has_images(message) else message
        for message in messages
    ]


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


def _content(message: BaseMessage) -> str | list[dict[str, Any]]:
    if isinstance(message.content, str):
        return message.content
    parts: list[Any] = []
    for block in message.content:
        if isinstance(block, str):
            parts.append(block)
        elif block.get("type") in ("text", "text-plain") and isinstance(block.get("text"), str):
            parts.append(block["text"])
        elif is_image(block):
            parts.append({"type": "image", "image": _image(block)})
        elif block.get("type") not in _UNSPOKEN:
            raise InvalidRequestError(
                f"pagedllm reads only text and images, but a message has a {block.get('type')!r} block."
            )
    return as_content(parts)


def _image(block: dict[str, Any]) -> Any:
    if block.get("source_type") == "base64":  # the standard block before LangChain 1.0
        block = {"base64": block.get("data")}
    return image_of("a message", block)
