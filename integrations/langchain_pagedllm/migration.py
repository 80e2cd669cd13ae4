"""The text that `HuggingFacePipeline` would return for an answer's tokens, whole or streamed."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from pagedllm import CompletionOutput, RequestOutput
from pagedllm.frameworks import PipelineCall


@dataclass(frozen=True)
class Migration:
    """For one call."""

    pipeline: PipelineCall
    tokenizer: Any
    streams_prompt: bool
    # `HuggingFacePipeline` ignores LangChain's `stop`. We honour it, and leave it out as other models do.
    cuts_stop: bool

    def whole(self, prompt: str, output: RequestOutput, answer: CompletionOutput) -> str:
        text = self.pipeline.text(prompt, output.prompt_token_ids, answer.token_ids)
        if not (self.cuts_stop and isinstance(stop := answer.stop_reason, str)):
            return text
        start = len(self.pipeline.text(prompt, output.prompt_token_ids, []))
        return text[:start] + text[start:].partition(stop)[0]


class Words(TextStreamer):
    """Turns a stream's deltas into the chunks that `HuggingFacePipeline` would yield."""

    def __init__(self, migration: Migration) -> None:
        super().__init__(migration.tokenizer, skip_prompt=not migration.streams_prompt, skip_special_tokens=True)
        self._cuts_stop = migration.cuts_stop
        self._has_prompt = False
        self._text = ""

    def add(self, delta: RequestOutput) -> str:
        (answer,) = delta.outputs
        if not self._has_prompt:
            self._has_prompt = True
            self.put(torch.tensor(delta.prompt_token_ids))
        if not self._cuts_stop:
            for token in answer.token_ids:
                self.put(torch.tensor([token]))
        if delta.finished or self._cuts_stop:
            self.end()
        text, self._text = self._text, ""
        # The engine's own text holds back what may turn out to be a stop string.
        return text + answer.text if self._cuts_stop else text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._text += text
