import asyncio
import operator
from functools import reduce
from typing import Literal

import pytest

pytest.importorskip("langchain_core")

from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from pydantic import BaseModel, ConfigDict

import reciter
from langchain_pagedllm import ChatPagedLLM, PagedLLM
from langchain_pagedllm.messages import to_dicts, with_instruction
from pagedllm import InvalidRequestError
from reciter import THOUGHT

BLOCKS = [{"type": "reasoning", "reasoning": "Two and two."}, {"type": "text", "text": "It is four."}]
CALL = ('<tool_call>{"name": "add", "arguments": {"a": 2', ', "b": 2}}', "</tool_call>")


class Sum(BaseModel):
    """After "{", the grammar leaves no choice."""

    model_config = ConfigDict(extra="forbid")
    total: Literal[4]


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


def make(*answer, kind=ChatPagedLLM, **arguments):
    return kind(reciter.llm(*THOUGHT, *(answer or ("It is", " four."))), **arguments)


def streamed(model, prompt="Sum?"):
    return reduce(operator.add, model.stream(prompt))


def astreamed(model, prompt="Sum?"):
    async def collect():
        return [chunk async for chunk in model.astream(prompt)]

    return reduce(operator.add, asyncio.run(collect()))


def invoked(model, prompt="Sum?"):
    return model.invoke(prompt)


def by_events(model, prompt="Sum?"):
    return model.stream_events(prompt, version="v3").output


def without_places(blocks):
    return [{name: value for name, value in block.items() if name != "index"} for block in blocks]


@pytest.mark.parametrize("ask", [invoked, streamed, astreamed])
def test_reasoning_is_a_block_and_the_content_stays_the_answer(ask):
    chat = make()
    message = ask(chat)
    assert (message.content, message.content_blocks) == ("It is four.", BLOCKS)
    assert ask(chat | StrOutputParser()) == "It is four."


@pytest.mark.parametrize(("ask", "version"), [(invoked, "v1"), (streamed, "v1"), (by_events, None)])
def test_a_content_of_blocks_has_the_reasoning_once(ask, version):
    message = ask(make(output_version=version))
    assert without_places(message.content) == BLOCKS
    assert to_dicts([message]) == [{"role": "assistant", "content": "It is four.", "reasoning": "Two and two."}]


def test_the_string_llm_gives_only_the_answer():
    llm = make(kind=PagedLLM)
    ((generation,),) = llm.generate(["Sum?"]).generations
    assert (generation.text, generation.generation_info["reasoning"]) == ("It is four.", "Two and two.")
    assert streamed(llm) == astreamed(llm) == "It is four."


def test_reasoning_goes_back_to_the_template():
    chat = make()
    reply = chat.invoke("Sum?")
    counts = [
        chat.get_num_tokens_from_messages([HumanMessage("Sum?"), each, HumanMessage("Sure?")])
        for each in (reply, AIMessage(reply.content))
    ]
    assert counts[0] - counts[1] == len("Two and two.") + 2


@pytest.mark.parametrize("kind", [ChatPagedLLM, PagedLLM])
def test_thinking_is_set_by_the_field_or_the_call_and_the_cache_knows(kind):
    def thinks(model, **call):
        prompts = ["Sum?"] if kind is PagedLLM else [[HumanMessage("Sum?")]]
        return "Two and two." in repr(model.generate(prompts, **call).generations)

    model = make(kind=kind, cache=InMemoryCache())
    assert thinks(model)
    assert not thinks(model, enable_thinking=False)
    model.enable_thinking = False
    assert not thinks(model)
    assert thinks(model, enable_thinking=True)


def test_a_chat_inherits_thinking_from_its_llm():
    assert invoked(ChatPagedLLM(llm=make(kind=PagedLLM, enable_thinking=False))).content_blocks == BLOCKS[1:]


@pytest.mark.parametrize("kind", [ChatPagedLLM, PagedLLM])
def test_a_control_token_counts_only_if_it_is_trusted(kind):
    def length(model, **call):
        prompts = ["a</s>b"] if kind is PagedLLM else [[HumanMessage("a</s>b")]]
        return model.generate(prompts, **call).llm_output["token_usage"]["prompt_tokens"]

    plain, trusting = make(kind=kind), make(kind=kind, trust_control_tokens=True)
    assert length(plain, trust_control_tokens=True) == length(trusting) == length(plain) - 3
    assert length(trusting, trust_control_tokens=False) == length(plain)


@pytest.mark.parametrize("ask", [invoked, streamed])
@pytest.mark.parametrize("kind", [ChatPagedLLM, PagedLLM])
def test_only_a_limit_inside_the_reasoning_is_warned_of(kind, ask, recwarn):
    assert ask(make(kind=kind, max_tokens=5) | StrOutputParser()) == "It is"
    assert not [each for each in recwarn if "reasoning" in str(each.message)]
    with pytest.warns(UserWarning, match="cut at 3 tokens.*reasoning"):
        assert ask(make(kind=kind, max_tokens=3) | StrOutputParser()) == ""


@pytest.mark.parametrize("ask", [invoked, streamed, by_events])
def test_half_a_call_is_invalid_and_is_not_completed(ask):
    chat = make(*CALL).bind_tools([add])
    assert [call["args"] for call in ask(chat).tool_calls] == [{"a": 2, "b": 2}]

    message = ask(make(*CALL, max_tokens=5).bind_tools([add]))
    (invalid,) = message.invalid_tool_calls
    assert '{"a": 2' in invalid["args"]
    assert (message.tool_calls, message.text) == ([], "")


def test_the_error_for_a_malformed_call_follows_a_call():
    bad = AIMessage("", invalid_tool_calls=[{"id": "7", "name": "add", "args": "{", "error": None}])
    turn, result = to_dicts([bad, ToolMessage("Malformed.", tool_call_id="7")])
    assert ([call["id"] for call in turn["tool_calls"]], result["name"]) == (["7"], "add")
    assert "tool_calls" not in to_dicts([bad])[0]


def test_the_schema_stays_with_the_question_while_tools_are_called():
    call = AIMessage("", tool_calls=[{"id": "7", "name": "add", "args": {"a": 2}}])
    turns = with_instruction(to_dicts([HumanMessage("Sum?"), call, ToolMessage("2", tool_call_id="7")]), "JSON.")
    assert [turn["content"] for turn in turns] == ["JSON.\n\nSum?", "", "2"]


def test_with_tools_a_structured_model_answers_or_calls():
    answer, call = (
        make(*reply).with_structured_output(Sum, tools=[add], include_raw=True).invoke("Sum?")
        for reply in (["{"], CALL)
    )
    assert (answer["parsed"], answer["raw"].content_blocks[0]) == (Sum(total=4), BLOCKS[0])
    assert (call["parsed"], call["parsing_error"], call["raw"].tool_calls[0]["name"]) == (None, None, "add")
    with pytest.raises(InvalidRequestError, match="include_raw"):
        make().with_structured_output(Sum, tools=[add])


def test_an_agent_may_have_tools_and_a_schema():
    agents = pytest.importorskip("langchain.agents")
    strategy = agents.structured_output.ProviderStrategy(Sum)
    agent = agents.create_agent(make("{"), [add], response_format=strategy)
    assert agent.invoke({"messages": ["Sum?"]})["structured_response"] == Sum(total=4)
