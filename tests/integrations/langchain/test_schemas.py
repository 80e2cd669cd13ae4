from datetime import date
from typing import Annotated, Literal, TypedDict

import pytest

pytest.importorskip("langchain_core")

from langchain_core.tools import Tool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field, NaiveDatetime

import tiny
from langchain_pagedllm import ChatPagedLLM
from langchain_pagedllm.structured import tool_schema
from pagedllm import InvalidRequestError


class Node(BaseModel):
    """A tree."""

    kids: list["Node"] = Field(max_length=1)


@tool
def plant(tree: Node) -> str:
    """Plant a tree."""
    return "planted"


@pytest.fixture
def chat():
    model = tiny.model(max_position_embeddings=2048, eos_token_id=tiny.EOS)
    return ChatPagedLLM(model, tokenizer=tiny.tokenizer(), temperature=5.0, max_tokens=400)


def test_a_recursive_class_is_enforced_as_a_tool(chat):
    trees = [chat.with_structured_output(Node, method="function_calling", seed=seed).invoke("a") for seed in range(8)]
    assert any(tree.kids for tree in trees)


def test_a_recursive_argument_of_a_tool_is_enforced(chat):
    for seed in range(8):
        (call,) = chat.bind_tools([plant], tool_choice="any", seed=seed).invoke("a").tool_calls
        assert plant.invoke(call["args"]) == "planted"


def test_a_schema_beside_json_object_is_enforced(chat):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert chat.invoke("a", response_format={"type": "json_object", "schema": schema}).content == '{"a": 1}'


@pytest.mark.parametrize("more", [{}, {"json_schema": {"name": "answer", "strict": True}}])
def test_a_response_format_without_its_schema_is_refused(chat, more):
    with pytest.raises(InvalidRequestError, match="has no schema"):
        chat.invoke("a", response_format={"type": "json_schema", **more})


class Person(TypedDict):
    """A person."""

    age: Annotated[Literal[30] | None, None, "In years."]


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_a_field_of_a_typed_dict_may_be_none(chat, method):
    people = [chat.with_structured_output(Person, method=method, seed=seed).invoke("a") for seed in range(8)]
    assert {person["age"] for person in people} == {30, None}


def book(start: NaiveDatetime, until: Annotated[date, Field(ge=date(2030, 1, 1), le=date(2030, 1, 9))]) -> str:
    """Book a room."""
    return "booked"


@pytest.mark.parametrize("given", [book, tool(book)], ids=["function", "tool"])
def test_the_arguments_of_a_forced_call_validate(chat, given):
    (call,) = chat.bind_tools([given], tool_choice="book", seed=0).invoke("a").tool_calls
    assert tool(book).invoke(call["args"]) == "booked"


def search(title: str, limit: int | None = 3) -> str:
    """Find a book.

    Args:
        title: Its name.
        limit: How many.
    """
    return title


class Search(BaseModel):
    """Find a book."""

    title: str = Field(description="Its name.")


@pytest.mark.parametrize("given", [search, tool(search), Search, Tool("find", search, "Find it.")])
def test_an_ordinary_tool_is_described_as_langchain_describes_it(given):
    assert tool_schema(given) == convert_to_openai_tool(given)


def test_a_tool_that_cannot_be_enforced_is_refused_only_when_forced(chat):
    class Solve(BaseModel):
        root: complex

    chat.bind_tools([Solve]).invoke("a", max_tokens=1)
    with pytest.raises(InvalidRequestError, match="'root' is complex"):
        chat.bind_tools([Solve], tool_choice="any").invoke("a")


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
def test_a_tool_in_mcps_or_anthropics_shape_keeps_its_arguments(chat, key):
    given = {"name": "f", key: {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}}
    assert chat.bind_tools([given], tool_choice="f").invoke("a").tool_calls[0]["args"] == {"n": 7}
    assert chat.with_structured_output(given).invoke("a") == {"n": 7}
