"""From the engine's outputs to LangChain's metadata."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages.ai import UsageMetadata

from pagedllm import CompletionOutput, RequestOutput
from pagedllm.frameworks import usage


def generation_info(answer: CompletionOutput, model_name: str, alternatives: int | None) -> dict[str, Any]:
    """LangChain joins the strings of a stream's chunks, so only the last delta has any."""
    info: dict[str, Any] = {}
    if answer.finish_reason is not None:
        info = {"finish_reason": answer.finish_reason, "model_name": model_name}
    if answer.logprobs:
        content = [
            {
                **_logprob(found[token]),
                "top_logprobs": [_logprob(each) for each in sorted(found.values(), key=_rank)[:alternatives]],
            }
            for token, found in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        info["logprobs"] = {"content": content}
    return info


def total_usage(usages: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in usages:
        total.update(each)
    return dict(total)


def usage_metadata(counts: Mapping[str, int]) -> UsageMetadata:
    return {
        "input_tokens": counts["prompt_tokens"],
        "output_tokens": counts["completion_tokens"],
        "total_tokens": counts["total_tokens"],
        "input_token_details": {"cache_read": counts["cached_tokens"]},
    }


def warn_if_only_reasoning(answer: CompletionOutput) -> None:
    """A chain hands on only the text, so the finish reason alone would not be seen."""
    if answer.finish_reason == "length" and answer.reasoning and not (answer.content or answer.tool_calls):
        warnings.warn(
            f"The reply was cut at {len(answer.token_ids):,} tokens, before it got from its reasoning to an answer. "
            "Raise max_tokens, or pass enable_thinking=False.",
            stacklevel=2,
        )


class StreamTotals:
    """Adds up a stream, each of whose deltas holds only what is new."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._content = self._reasoning = ""

    def add(self, delta: RequestOutput) -> dict[str, int] | None:
        """The whole stream's usage, if this is its last delta."""
        (new,) = delta.outputs
        self._tokens += new.token_ids
        self._content += new.content
        self._reasoning += new.reasoning
        if not delta.finished:
            return None
        warn_if_only_reasoning(replace(new, token_ids=self._tokens, content=self._content, reasoning=self._reasoning))
        return usage(delta, len(self._tokens))


def _logprob(entry: Any) -> dict[str, Any]:
    return {"token": entry.decoded_token, "logprob": entry.logprob}


def _rank(entry: Any) -> int:
    return entry.rank
