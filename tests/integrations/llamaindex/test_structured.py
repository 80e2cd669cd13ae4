"""Structured output and tools. The tiny model is random, so only the grammar can make it comply."""

import asyncio
from decimal import Decimal
from importlib.metadata import version
from typing import Literal

import pytest

pytest.importorskip("llama_index.core")

from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.program import FunctionCallingProgram
from llama_index.core.tools import FunctionTool
from llama_index.core.types import PydanticProgramMode
from pydantic import BaseModel, Field, NaiveDatetime

import pagedllm
import tiny
from gate import gate
from pagedllm import PagedLLMError, UnsupportedError

PROMPT = PromptTemplate("Describe {thing}")


class Tea(BaseModel):
    kind: Literal["茉莉花茶", "oolong"]
    hot: bool


def brew(kind: Literal["green", "black"]) -> str:
    """Brew a pot."""
    return f"A pot of {kind} is ready."


@pytest.fixture
def llm(make):
    return make(max_new_tokens=120)


async def collect(stream):
    return [each async for each in await stream]


def test_the_prompt_holds_the_schema_and_the_result_is_an_instance(llm, sent):
    result = llm.structured_predict(Tea, PROMPT, thing="{tea}")
    assert isinstance(result, Tea)
    assert sent[0].endswith("}\n\nDescribe {tea}</s>assistant:")
    assert '"enum": ["茉莉花茶", "oolong"]' in sent[0]
    assert asyncio.run(llm.astructured_predict(Tea, PROMPT, thing="{tea}")) == result


def test_a_stream_fills_the_object_in(llm):
    result = llm.structured_predict(Tea, PROMPT, thing="tea")
    streams = [
        list(llm.stream_structured_predict(Tea, PROMPT, thing="tea")),
        asyncio.run(collect(llm.astream_structured_predict(Tea, PROMPT, thing="tea"))),
    ]
    for objects in streams:
        assert objects[-1] == result
        assert any(each.kind == result.kind[:2] and each.hot is None for each in objects)


def test_as_structured_llm(llm):
    structured = llm.as_structured_llm(Tea)
    result = structured.complete("Tea?").raw
    assert isinstance(result, Tea)
    assert asyncio.run(structured.achat([ChatMessage("Tea?")])).raw == result
    assert list(structured.stream_chat([ChatMessage("Tea?")]))[-1].raw == result


def test_the_schema_goes_inside_the_users_own_format(make, sent):
    llm = make(max_new_tokens=120, completion_to_prompt=lambda text: f"Q: {text} A:")
    assert isinstance(llm.structured_predict(Tea, PROMPT, thing="tea"), Tea)
    assert sent[0].startswith("<s>Q: Answer with JSON")
    assert sent[0].endswith("Describe tea A:")


def test_an_unfinished_object_is_an_error(llm):
    with pytest.raises(PagedLLMError, match="Tea was unfinished after 4 tokens"):
        llm.structured_predict(Tea, PROMPT, {"max_tokens": 4}, thing="tea")
    with pytest.raises(PagedLLMError, match="Tea was unfinished after 4 tokens"):
        list(llm.stream_structured_predict(Tea, PROMPT, {"max_tokens": 4}, thing="tea"))


def test_function_mode_goes_through_a_tool_call(make, sent):
    llm = make(max_new_tokens=120, pydantic_program_mode=PydanticProgramMode.FUNCTION)
    result = llm.structured_predict(Tea, PROMPT, thing="tea")
    assert isinstance(result, Tea)
    assert "<tool_call>" in sent[0]
    if version("llama-index-core") == "0.14.5":  # whose program never passes its tool_choice on
        return
    program = FunctionCallingProgram.from_defaults(Tea, prompt=PROMPT, llm=llm, tool_choice="Tea")
    assert list(program.stream_call(thing="tea"))[-1] == result


def test_gathered_extractions_share_steps(llm, model):
    async def together():
        await asyncio.gather(*(llm.astructured_predict(Tea, PROMPT, thing=thing) for thing in "abc"))

    with gate() as held, tiny.meanwhile(lambda: tiny.eventually(lambda: held.submitted == 3), held.opened.set):
        asyncio.run(together())
    assert pagedllm.stats(model).peak_running == 3


def test_a_required_tool_is_called_under_its_own_name(llm, sent):
    tool = FunctionTool.from_defaults(brew, name="tea.brew")
    assert llm.predict_and_call([tool], "Tea, please", tool_required=True).response.startswith("A pot of")
    assert "Brew a pot." in sent[0]
    assert '"enum": ["green", "black"]' in sent[0]


def test_an_answer_without_a_call(make):
    llm = make()
    response = llm.chat_with_tools([FunctionTool.from_defaults(brew)], "Hi")
    assert llm.get_tool_calls_from_response(response, error_on_no_tool_call=False) == []
    with pytest.raises(ValueError, match="called no tool"):
        llm.get_tool_calls_from_response(response)


@pytest.mark.parametrize("streaming", [False, True])
def test_an_agent_calls_its_tool_and_shows_the_model_the_result(llm, sent, streaming):
    async def run():
        return await FunctionAgent(tools=[brew], llm=llm, initial_tool_choice="brew", streaming=streaming).run("Tea!")

    (call,) = asyncio.run(run()).tool_calls
    kind = call.tool_kwargs["kind"]
    assert f'{{"name": "brew", "arguments": {{"kind": "{kind}"}}}}' in sent[1]
    assert f"A pot of {kind} is ready." in sent[1]


def test_tools_are_refused_where_they_could_not_reach_the_prompt(make):
    with pytest.raises(UnsupportedError, match="messages_to_prompt"):
        make(messages_to_prompt=str).chat_with_tools([FunctionTool.from_defaults(brew)], "Hi")


def test_limits_that_pydantics_own_schema_leaves_out_are_met(llm):
    class Order(BaseModel):
        at: NaiveDatetime
        price: Decimal = Field(max_digits=3, decimal_places=1)

    assert llm.structured_predict(Order, PROMPT, thing="tea").at.tzinfo is None
