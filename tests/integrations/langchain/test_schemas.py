import pytest

pytest.importorskip("langchain_core")

from langchain_core.tools import tool
from pydantic import BaseModel, Field

import tiny
from langchain_pagedllm import ChatPagedLLM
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
