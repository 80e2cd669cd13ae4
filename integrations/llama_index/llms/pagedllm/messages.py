"""From LlamaIndex's messages and tools to those of a chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llama_index.core.base.llms.types import (
    CachePoint,
    ChatMessage,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool
from pydantic import BaseModel

from pagedllm import InvalidRequestError
from pagedllm.frameworks import as_content, class_schema

_ROLES = {"developer": "system", "chatbot": "assistant", "model": "assistant", "function": "tool"}


def check_blocks(messages: Sequence[ChatMessage]) -> None:
    for index, message in enumerate(messages):
        for block in message.blocks:
            # Every prefix is cached, so a CachePoint asks for nothing.
            if not isinstance(block, TextBlock | ImageBlock | ToolCallBlock | ThinkingBlock | CachePoint):
                raise InvalidRequestError(
                    f"Message {index} holds {type(block).__name__}, but PagedLLM reads only text and images."
                )


def has_images(message: ChatMessage) -> bool:
    return any(isinstance(block, ImageBlock) for block in message.blocks)


def prefixed(text: str, message: ChatMessage) -> ChatMessage:
    """A copy that opens with a paragraph of `text`."""
    return message.model_copy(update={"blocks": [TextBlock(text=f"{text}\n"), *message.blocks]})


def to_dicts(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    """The messages in OpenAI's shape."""
    turns = []
    called: dict[str | None, str] = {}
    for message in messages:
        role, extras = _ROLES.get(message.role.value, message.role.value), message.additional_kwargs
        turn: dict[str, Any] = {"role": role, "content": _content(message)}
        if thoughts := [
            block.content for block in message.blocks if isinstance(block, ThinkingBlock) and block.content
        ]:
            turn["reasoning"] = "\n".join(thoughts)
        if calls := tool_calls(message):
            turn["tool_calls"] = calls
            called |= {call.get("id"): call["function"]["name"] for call in calls}
        if role == "tool":
            # An agent gives only the call's id, and some templates print the tool's name.
            call_id = extras.get("tool_call_id")
            known = {"tool_call_id": call_id, "name": extras.get("name") or called.get(call_id)}
            turn |= {key: value for key, value in known.items() if value is not None}
        turns.append(turn)
    return turns


def _content(message: ChatMessage) -> str | list[dict[str, Any]]:
    if not has_images(message):
        return message.content or ""
    return as_content(
        [
            block.text if isinstance(block, TextBlock) else {"type": "image", "image": _image(block)}
            for block in message.blocks
            if isinstance(block, TextBlock | ImageBlock)
        ]
    )


def _image(block: ImageBlock) -> Any:
    """`resolve_image` would open any path or URL, so those go to pagedllm, which opens only what is allowed."""
    if block.image is None:
        return block.path or (block.url and str(block.url))
    return block.resolve_image().read()


def tool_calls(message: ChatMessage) -> list[dict[str, Any]]:
    """The calls in a message, in OpenAI's shape. LlamaIndex keeps them in either of two places."""
    return [
        {
            "id": block.tool_call_id,
            "type": "function",
            "function": {"name": block.tool_name, "arguments": block.tool_kwargs},
        }
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ] or [
        call.model_dump() if isinstance(call, BaseModel) else call
        for call in message.additional_kwargs.get("tool_calls") or ()
    ]


def selections(message: ChatMessage) -> list[ToolSelection]:
    found = []
    for call in tool_calls(message):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        found.append(ToolSelection(tool_id=call.get("id") or name, tool_name=name, tool_kwargs=arguments))
    return found


def tool_schema(tool: BaseTool) -> dict[str, Any]:
    schema = tool.metadata.to_openai_tool(skip_length_check=True)
    # The agent looks a call up by the tool's own name, not by the one that was altered to suit OpenAI.
    schema["function"]["name"] = tool.metadata.get_name()
    if (arguments := tool.metadata.fn_schema) is not None:  # in the form whose forced calls always validate
        parameters = class_schema(arguments)
        schema["function"]["parameters"] = {
            key: parameters[key] for key in parameters if key not in ("title", "description")
        }
    return schema


def tool_choice(choice: str | Mapping[str, Any] | None, required: bool) -> Any:
    """LlamaIndex names a tool with a bare string."""
    if choice is None or choice == "auto":
        return "required" if required else "auto"
    if isinstance(choice, str) and choice not in ("none", "required"):
        return {"type": "function", "function": {"name": choice}}
    return choice
