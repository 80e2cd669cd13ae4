"""From the engine's outputs to LlamaIndex's responses."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    LogProb,
    MessageRole,
    ThinkingBlock,
    ToolCallBlock,
)

from llama_index.llms.pagedllm.messages import tool_calls
from pagedllm import CompletionOutput, RequestOutput
from pagedllm.adapter import usage


class Answer:
    """One request's answer so far. Give it the whole output, or each delta of a stream in turn."""

    def __init__(
        self, model_name: str, max_tokens: int | None, streams: bool, several_calls: bool = True, tokenizer: Any = None
    ) -> None:
        """With a `tokenizer`, the text begins as its tokens alone would decode, not as they go on from the prompt."""
        self._tokenizer = tokenizer
        self._first_tokens: list[int] = []
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._streams = streams
        self._several_calls = several_calls
        self._text = self._reasoning = ""
        self._length = 0
        self._logprobs: list[list[LogProb]] = []

    def completion(self, output: RequestOutput) -> CompletionResponse:
        shared = self._add(output)
        if self._reasoning:
            shared["additional_kwargs"]["thinking"] = self._reasoning
        return CompletionResponse(text=self._text, **shared)

    def chat(self, output: RequestOutput) -> ChatResponse:
        shared = self._add(output)
        message = ChatMessage(role=MessageRole.ASSISTANT, content=self._text)
        if self._reasoning:
            message.blocks.insert(0, ThinkingBlock(content=self._reasoning))
        if invalid := output.outputs[0].invalid_tool_calls:
            message.additional_kwargs["invalid_tool_calls"] = [asdict(call) for call in invalid]
        if calls := output.outputs[0].tool_calls[: None if self._several_calls else 1]:
            message.blocks += [
                ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments) for call in calls
            ]
            message.additional_kwargs["tool_calls"] = tool_calls(message)  # where streaming programs look
        return ChatResponse(message=message, **shared)

    def _add(self, output: RequestOutput) -> dict[str, Any]:
        (new,) = output.outputs
        content = self._content(new)
        self._text += content
        self._reasoning += new.reasoning
        self._length += len(new.token_ids)
        for token, found in zip(new.token_ids, new.logprobs or (), strict=False):
            entries = [found[token], *(entry for other, entry in found.items() if other != token)]
            self._logprobs.append([LogProb(token=each.decoded_token or "", logprob=each.logprob) for each in entries])
        # A query engine or an agent hands back only the text, so none of these would be seen.
        for problem in self._problems(new, len(output.prompt_token_ids)):
            warnings.warn(problem, stacklevel=2)
        return {
            "delta": content if self._streams else None,
            "additional_kwargs": {"thinking_delta": new.reasoning} if self._streams and new.reasoning else {},
            "logprobs": self._logprobs or None,
            "raw": {
                "model": self._model_name,
                "finish_reason": new.finish_reason,
                "usage": usage(output, self._length),
            },
        }

    def _content(self, new: CompletionOutput) -> str:
        """SentencePiece drops the space before a text's first word."""
        if self._tokenizer is None:
            return new.content
        self._first_tokens += new.token_ids
        if not new.content:
            return ""
        alone, self._tokenizer = self._tokenizer.decode(self._first_tokens, skip_special_tokens=True), None
        spaces = len(new.content) - len(new.content.lstrip(" "))
        return new.content[1:] if spaces and not alone.startswith(" " * spaces) else new.content

    def _problems(self, new: CompletionOutput, prompt_length: int) -> Iterator[str]:
        if new.finish_reason == "length" and self._length < (self._max_tokens or 0):
            yield (
                f"The answer was cut at {self._length:,} of {self._max_tokens:,} tokens, because a prompt of "
                f"{prompt_length:,} tokens left no more room in the window. Shorten the prompt."
            )
        elif new.finish_reason == "length" and self._reasoning and not (self._text or new.tool_calls):
            yield (
                f"The reply was cut at {self._length:,} tokens, before it got from its reasoning to an answer. "
                "Raise max_new_tokens, or pass enable_thinking=False."
            )
        for call in new.invalid_tool_calls:
            yield f"The model wrote a tool call that cannot be read, and is not run: {call.error}"
