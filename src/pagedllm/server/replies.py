"""From `LLM`'s outputs to OpenAI's choices. An object serves one request."""

import json
from collections.abc import Iterable
from typing import Any

from pagedllm.outputs import CompletionOutput, RequestOutput, ToolCall
from pagedllm.server import logprobs
from pagedllm.text.replies.detokenizer import Spellings

Json = dict[str, Any]


class ChatReply:
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, alternatives: int, one_call: bool) -> None:
        self._alternatives, self._most_calls = alternatives, 1 if one_call else None
        self._begun: set[int] = set()

    def tokens(self, answer: CompletionOutput) -> int:
        return len(answer.token_ids)

    def whole(self, index: int, result: RequestOutput, answer: CompletionOutput) -> Json:
        message = {"role": "assistant", "content": None if answer.tool_calls else "", "refusal": None}
        return self._choice(index, answer) | {"message": message | self._said(answer)}

    def chunks(self, index: int, result: RequestOutput, answer: CompletionOutput) -> Iterable[Json]:
        # OpenAI's client counts twice any logprobs or calls that are in a choice's first chunk.
        if index not in self._begun:
            self._begun.add(index)
            yield {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        delta = self._said(answer)
        for place, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = place
        if delta or answer.logprobs or answer.finish_reason:
            yield self._choice(index, answer) | {"delta": delta}

    def _choice(self, index: int, answer: CompletionOutput) -> Json:
        found = answer.logprobs and logprobs.for_chat(answer.token_ids, answer.logprobs, self._alternatives)
        return {"index": index, "logprobs": found or None, "finish_reason": answer.finish_reason}

    def _said(self, answer: CompletionOutput) -> Json:
        said = {
            # A client would run a malformed call, so that is given as the text that it is.
            "content": answer.content + "".join(call.text for call in answer.invalid_tool_calls),
            "reasoning": answer.reasoning,
            "reasoning_content": answer.reasoning,
            "tool_calls": list(map(_call, answer.tool_calls[: self._most_calls])),
        }
        return {key: value for key, value in said.items() if value}


class TextReply:
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Any, echo: bool, only_echo: bool) -> None:
        self._tokenizer, self._echo, self._only_echo = tokenizer, echo, only_echo
        self._offsets: dict[int, int] = {}  # where the next token of each choice begins

    def tokens(self, answer: CompletionOutput) -> int:
        return 0 if self._only_echo else len(answer.token_ids)

    def whole(self, index: int, result: RequestOutput, answer: CompletionOutput) -> Json:
        echoed = self._prompt(result) if self._echo and index not in self._offsets else ""
        offset, count, found = self._offsets.setdefault(index, len(echoed)), self.tokens(answer), None
        if answer.logprobs is not None:
            found = logprobs.for_text(answer.token_ids[:count], answer.logprobs[:count], offset)
            self._offsets[index] += sum(map(len, found["tokens"]))
            if self._echo:
                found = {key: before + found[key] for key, before in self._prompt_logprobs(result, echoed).items()}
        text, reason = ("", "length") if self._only_echo else (answer.text, answer.finish_reason)
        return {"index": index, "text": echoed + text, "logprobs": found, "finish_reason": reason}

    def chunks(self, index: int, result: RequestOutput, answer: CompletionOutput) -> Iterable[Json]:
        choice = self.whole(index, result, answer)
        return [choice] if choice["text"] or choice["logprobs"] or choice["finish_reason"] else []

    def _prompt(self, result: RequestOutput) -> str:
        return result.prompt or str(self._tokenizer.decode(result.prompt_token_ids))

    def _prompt_logprobs(self, result: RequestOutput, text: str) -> dict[str, list[Any]]:
        first, *rest = result.prompt_token_ids
        opening = Spellings(self._tokenizer).of(first)
        # The tokenizer may have added it, or a space before it.
        offset = next((len(each) for each in (opening, opening.lstrip()) if text.startswith(each)), 0)
        found = logprobs.for_text(rest, [each for each in result.prompt_logprobs or () if each], offset)
        unscored = {"tokens": opening, "text_offset": 0}
        return {key: [unscored.get(key), *values] for key, values in found.items()}


Reply = ChatReply | TextReply


def usage(results: Iterable[RequestOutput], generated: int) -> Json:
    """`results` has one for each prompt."""
    counts = [(len(result.prompt_token_ids), result.num_cached_tokens) for result in results]
    prompt, cached = map(sum, zip(*counts, strict=True))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
