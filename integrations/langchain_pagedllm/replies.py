"""From the engine's answers to LangChain's messages."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from langchain_pagedllm.results import usage_metadata
from pagedllm import CompletionOutput

# Under this name in `additional_kwargs`, LangChain makes a reasoning block, and `content` stays a plain string.
_REASONING = "reasoning_content"


def whole(answer: CompletionOutput, several_calls: bool, counts: Mapping[str, int]) -> AIMessage:
    return AIMessage(
        answer.content,
        additional_kwargs={_REASONING: answer.reasoning} if answer.reasoning else {},
        tool_calls=[tool_call(name=c.name, args=c.arguments, id=c.id) for c in _calls(answer, several_calls)],
        invalid_tool_calls=[
            invalid_tool_call(name=call.name, args=call.text, id=call.id, error=call.error)
            for call in answer.invalid_tool_calls
        ],
        usage_metadata=usage_metadata(counts),
    )


def chunk(delta: CompletionOutput, several_calls: bool, counts: Mapping[str, int] | None) -> AIMessageChunk:
    """A delta's text and calls."""
    return AIMessageChunk(
        content=delta.content,
        tool_call_chunks=[
            tool_call_chunk(name=call.name, args=json.dumps(call.arguments), id=call.id, index=index)
            for index, call in enumerate(_calls(delta, several_calls))
        ],
        usage_metadata=usage_metadata(counts) if counts else None,
        chunk_position=None if delta.finish_reason is None else "last",
    )


def side_chunks(delta: CompletionOutput) -> Iterator[AIMessageChunk]:
    """Its reasoning and malformed calls. In a chunk with text, LangChain's event stream would misplace or lose them."""
    if delta.reasoning:
        yield AIMessageChunk(content="", additional_kwargs={_REASONING: delta.reasoning})
    for index, call in enumerate(delta.invalid_tool_calls, len(delta.tool_calls)):
        # LangChain completes whatever starts as JSON, and an agent would run the result. A chunk has no `error`.
        args = f"Invalid call ({call.error}): {call.text}"
        yield AIMessageChunk(
            content="", tool_call_chunks=[tool_call_chunk(name=call.name, args=args, id=call.id, index=index)]
        )


def _calls(answer: CompletionOutput, several: bool) -> list[Any]:
    """No grammar holds a model that is free to choose to one call."""
    return answer.tool_calls[: None if several else 1]
