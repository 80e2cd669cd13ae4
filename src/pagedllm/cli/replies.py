"""An answer as the fields of a result."""

from dataclasses import asdict
from typing import Any

from pagedllm.outputs import CompletionOutput, Logprob, RequestOutput

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def as_fields(output: RequestOutput) -> dict[str, Any]:
    answers = list(map(_answer, output.outputs))
    scored = output.prompt_logprobs
    return {
        **(answers[0] if len(answers) == 1 else {"choices": answers}),
        **({} if scored is None else {"prompt_logprobs": list(map(_logprobs, output.prompt_token_ids, scored))}),
        "prompt_tokens": len(output.prompt_token_ids),
        "generated_tokens": sum(len(answer.token_ids) for answer in output.outputs),
    }


def ends_in_reasoning(output: RequestOutput) -> bool:
    return any(each.finish_reason == "length" and each.reasoning and not each.content for each in output.outputs)


def _answer(answer: CompletionOutput) -> dict[str, Any]:
    optional = {
        "reasoning": answer.reasoning,
        "tool_calls": list(map(asdict, answer.tool_calls)),
        "invalid_tool_calls": list(map(asdict, answer.invalid_tool_calls)),
        "logprobs": list(map(_logprobs, answer.token_ids, answer.logprobs or ())),
    }
    present = {name: value for name, value in optional.items() if value}
    return {"text": answer.content, **present, "finish_reason": answer.finish_reason}


def _logprobs(token: int, found: dict[int, Logprob] | None) -> dict[str, Any] | None:
    if found is None:
        return None
    described = {
        each: {"id": each, "token": value.decoded_token, "logprob": max(value.logprob, _LEAST_LOGPROB)}
        for each, value in sorted(found.items(), key=lambda item: item[1].rank)
    }
    return described[token] | {"top": list(described.values())}
