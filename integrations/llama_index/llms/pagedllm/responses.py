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
from pagedllm.frameworks import usage

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Answer:
    """One request's answer so far. Give it the whole output, or each delta of a stream in turn."""

    def __init__(
        self, model_name: str, max_tokens: int | None, streams: bool, several_calls: bool = True, tokenizer: Any = None
    ) -> None:
        """With a `tokenizer`, the text begins and ends as its tokens alone would decode."""
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._has_begun = False
        self._model_name = model_name
        self._max_tokens = max_tokens
        self._streams = streams
        self._several_calls = several_calls
        self._text = self._reasoning = ""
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
        self._tokens += new.token_ids
        content = new.content if self._tokenizer is None else self._as_decoded_alone(new)
        self._text += content
        self._reasoning += new.reasoning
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
                "usage": usage(output, len(self._tokens)),
            },
        }

    def _as_decoded_alone(self, new: CompletionOutput) -> str:
        """SentencePiece drops the space before a text's first word, and stock marks a last character that is cut."""
        content, begins = new.content, new.content.startswith(" ") and not self._has_begun
        ends = new.finish_reason is not None and not isinstance(new.stop_reason, str)
        alone = self._tokenizer.decode(self._tokens, skip_special_tokens=True) if begins or ends else ""
        if begins and not alone.startswith(" " * (len(content) - len(content.lstrip(" ")))):
            content = content[1:]
        self._has_begun |= bool(new.content)
        if ends and (content or self._text or not (self._reasoning or new.reasoning)):
            content += _BROKEN * (_broken_at_end(alone) - _broken_at_end(self._text + content))
        return content

    def _problems(self, new: CompletionOutput, prompt_length: int) -> Iterator[str]:
        if new.finish_reason == "length" and len(self._tokens) < (self._max_tokens or 0):
            yield (
                f"The answer was cut at {len(self._tokens):,} of {self._max_tokens:,} tokens, because a prompt of "
                f"{prompt_length:,} tokens left no more room in the window. Shorten the prompt."
            )
        elif new.finish_reason == "length" and self._reasoning and not (self._text or new.tool_calls):
            yield (
                f"The reply was cut at {len(self._tokens):,} tokens, before it got from its reasoning to an answer. "
                "Raise max_new_tokens, or pass enable_thinking=False."
            )
        for call in new.invalid_tool_calls:
            yield f"The model wrote a tool call that cannot be read, and is not run: {call.error}"


def _broken_at_end(text: str) -> int:
    return len(text) - len(text.rstrip(_BROKEN))
