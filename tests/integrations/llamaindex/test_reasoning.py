import asyncio
from typing import Literal

import pytest

pytest.importorskip("llama_index.core")

from llama_index.core import PromptTemplate, get_response_synthesizer
from llama_index.core.agent.workflow import AgentStream, FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ThinkingBlock
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel, ConfigDict

import reciter
from llama_index.llms.pagedllm import PagedLLM
from pagedllm import PagedLLMError

ASK = [ChatMessage(content="Sum?")]
BLOCKS = [ThinkingBlock(content="Two and two."), TextBlock(text="It is four.")]


class Sum(BaseModel):
    """After "{", the grammar leaves no choice."""

    model_config = ConfigDict(extra="forbid")
    total: Literal[4]


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


def reciting(*answer, **arguments):
    return PagedLLM(reciter.llm(*reciter.THOUGHT, *(answer or ("It is", " four."))), **arguments)


def joined(responses):
    thinking = "".join(response.additional_kwargs.get("thinking_delta", "") for response in responses)
    return thinking, "".join(response.delta for response in responses)


def test_a_chat_has_a_thinking_block():
    llm = reciting()
    responses = list(llm.stream_chat(ASK))
    assert llm.chat(ASK).message.blocks == responses[-1].message.blocks == BLOCKS
    assert joined(responses) == ("Two and two.", "It is four.")


def test_a_completion_is_only_the_answer():
    llm = reciting()
    response = llm.complete("Sum?")
    assert (response.additional_kwargs["thinking"], response.text) == ("Two and two.", "It is four.")
    assert joined(list(llm.stream_complete("Sum?"))) == ("Two and two.", "It is four.")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_query_engine_sees_only_the_answer(streaming):
    answer = get_response_synthesizer(reciting(), streaming=streaming).get_response("Sum?", ["Two and two."])
    assert "".join(answer) == "It is four."


def test_a_structured_prediction_follows_the_reasoning():
    llm, prompt = reciting("{"), PromptTemplate("Sum?")
    assert llm.structured_predict(Sum, prompt) == list(llm.stream_structured_predict(Sum, prompt))[-1] == Sum(total=4)


def test_a_chat_engine_gives_the_reasoning_back_to_the_template(sent):
    engine = SimpleChatEngine.from_defaults(llm=reciting())
    assert engine.chat("Sum?").response == "It is four."
    engine.chat("Sure?")
    assert "<think>Two and two.</think>It is four." in sent[-1]


def test_an_agent_streams_its_thinking_apart():
    async def run():
        handler = FunctionAgent(tools=[add], llm=reciting()).run("Sum?")
        events = [event async for event in handler.stream_events() if isinstance(event, AgentStream)]
        return "".join(event.thinking_delta or "" for event in events), str(await handler)

    assert asyncio.run(run()) == ("Two and two.", "It is four.")


@pytest.mark.parametrize(("method", "prompt"), [("chat", ASK), ("complete", "Sum?")])
def test_thinking_is_set_by_the_field_or_the_call(method, prompt):
    def thinks(llm, **call):
        return "Two and two." in repr(getattr(llm, method)(prompt, **call))

    default, off = reciting(), reciting(enable_thinking=False)
    assert [thinks(default, enable_thinking=False), thinks(default)] == [False, True]
    assert [thinks(off, enable_thinking=True), thinks(off)] == [True, False]


@pytest.mark.parametrize(("method", "prompt"), [("chat", [ChatMessage(content="a</s>b")]), ("complete", "a</s>b")])
def test_a_control_token_counts_only_if_it_is_trusted(method, prompt):
    def length(llm, **call):
        return getattr(llm, method)(prompt, **call).raw["usage"]["prompt_tokens"]

    plain = reciting()
    assert length(plain, trust_control_tokens=True) == length(reciting(trust_control_tokens=True)) == length(plain) - 3


def test_only_a_limit_inside_the_reasoning_is_warned_of(recwarn):
    assert reciting(max_new_tokens=5).predict(PromptTemplate("Sum?")) == "It is"
    assert not [each for each in recwarn if "reasoning" in str(each.message)]
    with pytest.warns(UserWarning, match="cut at 3 tokens.*reasoning"):
        assert "".join(reciting(max_new_tokens=3).stream(PromptTemplate("Sum?"))) == ""


def test_a_malformed_call_is_reported_and_is_no_answer():
    llm = reciting('<tool_call>{"name": "add", "arguments": {"a": two}}', "</tool_call>")
    with pytest.warns(UserWarning, match="cannot be read"):
        message = llm.chat_with_tools([FunctionTool.from_defaults(add)], "Sum?").message
    assert message.content == ""
    assert '"a": two' in message.additional_kwargs["invalid_tool_calls"][0]["text"]

    async def run():
        return await FunctionAgent(tools=[add], llm=llm).run("Sum?")

    with pytest.warns(UserWarning, match="cannot be read"), pytest.raises(PagedLLMError, match='"a": two'):
        asyncio.run(run())
