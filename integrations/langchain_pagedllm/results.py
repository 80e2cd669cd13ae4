"""From the engine's outputs to LangChain's metadata."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages.ai import UsageMetadata

from pagedllm import CompletionOutput, RequestOutput
from pagedllm.adapter import usage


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


class StreamUsage:
    """Counts a stream's tokens, of which each delta holds only the new ones."""

    def __init__(self) -> None:
        self._tokens = 0

    def add(self, delta: RequestOutput) -> dict[str, int] | None:
        """The whole stream's usage, if this is its last delta."""
        self._tokens += len(delta.outputs[0].token_ids)
        return usage(delta, self._tokens) if delta.finished else None


def _logprob(entry: Any) -> dict[str, Any]:
    return {"token": entry.decoded_token, "logprob": entry.logprob}


def _rank(entry: Any) -> int:
    return entry.rank
