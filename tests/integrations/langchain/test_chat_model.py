"""Tools, structured output and usage. The grammar makes a random model's answers valid."""

import asyncio
import functools
import operator
from typing import Literal

import pytest
import torch

import pagedllm
import tiny
from gate import gate
from pagedllm import InvalidRequestError, StructuredOutputsParams, UnsupportedError

pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import ConfigurableField
from pydantic import BaseModel, ConfigDict, create_model

from langchain_pagedllm import ChatPagedLLM

TOKENIZER = tiny.tokenizer()
QUESTIONS = [f"Question {number}?" for number in range(40)]


class Paint(BaseModel):
    """Paint the fence."""

    model_config = ConfigDict(extra="forbid")
    colour: Literal["red", "绿"]


@pytest.fixture
def chat():
    # A step has room for every prompt, so that no short answer ends before the last request starts.
    model = tiny.model(max_position_embeddings=4096)
    return ChatPagedLLM(model, tokenizer=TOKENIZER, max_tokens=200, max_num_batched_tokens=32768)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the model answers."""
    seen, generate = [], pagedllm.LLM.generate

    def recording(*arguments, **named):
        outputs = generate(*arguments, **named)
        seen.extend(output.prompt for output in outputs)
        return outputs

    monkeypatch.setattr(pagedllm.LLM, "generate", recording)
    return seen


def test_usage_counts_the_templated_prompt_and_its_cached_part(chat):
    messages = [HumanMessage("茶" * 20)]
    length = len(TOKENIZER(f"user: {'茶' * 20}</s>assistant:")["input_ids"])
    first = chat.invoke(messages, max_tokens=5).usage_metadata
    streamed = functools.reduce(operator.add, chat.stream(messages, max_tokens=5))
    counts = {"input_tokens": length, "output_tokens": 5, "total_tokens": length + 5}
    assert first == {**counts, "input_token_details": {"cache_read": 0}}
    assert streamed.usage_metadata == {**counts, "input_token_details": {"cache_read": 64}}
    assert streamed.response_metadata["finish_reason"] == "length"
    assert chat.get_num_tokens_from_messages(messages) == length
    with_tools = chat.bind_tools([Paint]).invoke(messages, max_tokens=1).usage_metadata["input_tokens"]
    assert chat.get_num_tokens_from_messages(messages, [Paint]) == with_tools > length


def test_tools_reach_the_prompt_and_results_go_back_in(chat, prompts):
    bound = chat.bind_tools([Paint], tool_choice="Paint")
    reply = bound.invoke("Go")
    (call,) = reply.tool_calls
    assert (call["name"], reply.content, reply.response_metadata["finish_reason"]) == ("Paint", "", "tool_calls")
    assert "Paint the fence." in prompts[0]
    assert "colour" in prompts[0]
    (streamed,) = functools.reduce(operator.add, bound.stream("Go")).tool_calls
    assert Paint(**streamed["args"]) == Paint(**call["args"])

    history = [HumanMessage("Go"), AIMessage("", tool_calls=[{**call, "args": {"colour": "mauve"}}])]
    chat.bind_tools([Paint]).invoke([*history, ToolMessage("It is {wet}.", tool_call_id=call["id"])], max_tokens=1)
    assert prompts[1].index("mauve") < prompts[1].index("It is {wet}.")


def test_a_forced_answer_holds_one_call_unless_more_are_allowed(chat):
    bound = chat.bind_tools([Paint], tool_choice="any", temperature=5.0, top_k=0, max_tokens=250)
    torch.manual_seed(0)
    assert {len(reply.tool_calls) for reply in bound.batch(["Go"] * 12)} == {1}
    assert max(len(reply.tool_calls) for reply in bound.batch(["Go"] * 12, parallel_tool_calls=True)) > 1


def test_bound_tools_keep_a_batch_whole(chat):
    replies = chat.bind_tools([Paint], tool_choice="any").batch(QUESTIONS)
    assert len({reply.tool_calls[0]["id"] for reply in replies}) == pagedllm.stats(chat.model).peak_running == 40


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output_is_an_instance_and_keeps_a_batch_whole(chat, prompts, method):
    results = chat.with_structured_output(Paint, method=method, include_raw=True).batch(QUESTIONS)
    assert {type(result["parsed"]) for result in results} == {Paint}
    assert pagedllm.stats(chat.model).peak_running == 40
    assert ("colour" in prompts[0]) == (method != "json_mode")
    as_dict = chat.with_structured_output(Paint.model_json_schema(), method=method)
    assert asyncio.run(as_dict.ainvoke("Go")).keys() == {"colour"}


@pytest.mark.parametrize("schema", [Paint, Paint.model_json_schema()])
def test_an_answer_that_is_cut_short_is_an_error(chat, schema):
    with pytest.raises(OutputParserException, match="Raise max_tokens"):
        chat.with_structured_output(schema, max_tokens=12).invoke("Go")
    result = chat.with_structured_output(schema, include_raw=True, max_tokens=12).invoke("Go")
    assert result["parsed"] is None
    assert result["parsing_error"].llm_output == result["raw"].content


def test_structured_output_has_an_error_for_each_input(chat):
    good, bad = chat.with_structured_output(Paint).batch(["Go", "x" * 5000], return_exceptions=True)
    assert isinstance(good, Paint)
    assert isinstance(bad, InvalidRequestError)


def test_the_cache_tells_apart_two_classes_of_one_name(chat):
    chat.cache = InMemoryCache()
    for word in ("left", "right"):
        schema = create_model("Side", __config__={"extra": "forbid"}, side=(Literal[word], ...))
        assert word in chat.invoke("Go", structured_outputs=StructuredOutputsParams(json=schema)).content


def test_an_agent_gets_a_structured_response(chat):
    agents = pytest.importorskip("langchain.agents")
    agent = agents.create_agent(chat, response_format=agents.structured_output.ProviderStrategy(Paint))
    assert isinstance(agent.invoke({"messages": ["Go"]})["structured_response"], Paint)


def test_what_cannot_work_is_refused(chat):
    with pytest.raises(InvalidRequestError, match="the model reads only text"):
        chat.invoke([HumanMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}])])
    with pytest.raises(InvalidRequestError, match="'Sand'"):
        chat.bind_tools([Paint], tool_choice="Sand")
    with pytest.raises(UnsupportedError, match="strict"):
        chat.bind_tools([Paint], strict=True)
    with pytest.raises(InvalidRequestError, match="dtype"):
        ChatPagedLLM(llm=chat, dtype="float16")


@pytest.mark.parametrize("shape", ["agent", "configurable_fields"])
def test_max_concurrency_lifts_the_cap_on_a_batch(shape):
    model, count = tiny.model(), 40  # more than any default pool of threads
    chat = ChatPagedLLM(model, tokenizer=tiny.tokenizer(), max_tokens=4, ignore_eos=True)
    if shape == "agent":
        runnable, each = pytest.importorskip("langchain.agents").create_agent(chat), {"messages": [("user", "a")]}
    else:
        runnable, each = chat.configurable_fields(seed=ConfigurableField(id="seed")), "a"

    with gate() as held, tiny.meanwhile(lambda: tiny.eventually(lambda: held.submitted == count), held.opened.set):
        runnable.batch([each] * count, {"max_concurrency": count, "configurable": {"seed": 1}})

    assert pagedllm.stats(model).peak_running == count
