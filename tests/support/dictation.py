"""Making any model write a given reply, through the whole of `LLM`."""

from unittest import mock

from pagedllm import SamplingParams
from pagedllm.text.grammars.constraints import Forced


def chat(llm, messages, text, max_tokens=999, stop=None, **arguments):
    """The result of a chat in which the model writes `text` and stops, and its deltas, which must add up to it."""
    tokenizer = llm.get_tokenizer()
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    params = SamplingParams(max_tokens=max_tokens, stop=stop)
    with mock.patch("pagedllm.text.job.Job._constraints", return_value=lambda: Forced(tokens, None)):
        (result,) = llm.chat(messages, params, **arguments)
        deltas = [delta.outputs[0] for delta in llm.stream(messages, params, **arguments)]

    (whole,) = result.outputs
    for field in "text", "content", "reasoning":
        assert "".join(getattr(delta, field) for delta in deltas) == getattr(whole, field)
    assert calls(deltas[-1]) == calls(whole)
    assert len(deltas[-1].invalid_tool_calls) == len(whole.invalid_tool_calls)
    assert deltas[-1].finish_reason == whole.finish_reason
    return result, deltas


def calls(answer):
    return [(call.name, call.arguments) for call in answer.tool_calls]
