"""From the engine's outputs to LlamaIndex's responses."""

import warnings
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    LogProb,
    MessageRole,
    ToolCallBlock,
)

from llama_index.llms.pagedllm.messages import tool_calls
from pagedllm import RequestOutput
from pagedllm.adapter import usage


class Answer:
    """One request's answer so far. Give it the whole output, or each delta of a stream in turn."""

    def __init__(self, model_name: str, max_tokens: int | None, streams: bool, several_calls: bool = True) -> None:
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._streams = streams
        self._several_calls = several_calls
        self._text = ""
        self._length = 0
        self._logprobs: list[list[LogProb]] = []

    def completion(self, output: RequestOutput) -> CompletionResponse:
        shared = self._add(output)
        return CompletionResponse(text=self._text, **shared)

    def chat(self, output: RequestOutput) -> ChatResponse:
        shared = self._add(output)
        message = ChatMessage(role=MessageRole.ASSISTANT, content=self._text)
        if calls := output.outputs[0].tool_calls[: None if self._several_calls else 1]:
            message.blocks += [
                ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments) for call in calls
            ]
            message.additional_kwargs["tool_calls"] = tool_calls(message)  # where streaming programs look
        return ChatResponse(message=message, **shared)

    def _add(self, output: RequestOutput) -> dict[str, Any]:
        new, prompt_length = output.outputs[0], len(output.prompt_token_ids)
        self._text += new.text
        self._length += len(new.token_ids)
        for token, found in zip(new.token_ids, new.logprobs or (), strict=False):
            entries = [found[token], *(entry for other, entry in found.items() if other != token)]
            self._logprobs.append([LogProb(token=each.decoded_token or "", logprob=each.logprob) for each in entries])
        # A query engine hands back only the text, so the finish reason alone would not be seen.
        if new.finish_reason == "length" and self._length < (self._max_tokens or 0):
            warnings.warn(
                f"The answer was cut at {self._length:,} of {self._max_tokens:,} tokens, because a prompt of "
                f"{prompt_length:,} tokens left no more room in the window. Shorten the prompt.",
                stacklevel=2,
            )
        return {
            "delta": new.text if self._streams else None,
            "logprobs": self._logprobs or None,
            "raw": {
                "model": self._model_name,
                "finish_reason": new.finish_reason,
                "usage": usage(output, self._length),
            },
        }
