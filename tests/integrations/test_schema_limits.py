"""The frameworks read a schema before the engine sees it."""

import pytest

import tiny
from pagedllm import InvalidRequestError, UnsupportedError

pydantic = pytest.importorskip("pydantic")


def classes(links):
    inner = int
    for number in range(links):
        config = pydantic.ConfigDict(defer_build=True)
        inner = pydantic.create_model(f"C{number}", __config__=config, inner=(inner, ...))
    return inner


@pytest.fixture
def chat():
    return pytest.importorskip("langchain_pagedllm").ChatPagedLLM(tiny.model(), tokenizer=tiny.tokenizer())


def structured_tool(definitions):
    from langchain_core.tools import StructuredTool

    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
    return StructuredTool(name="f", description="Does it.", args_schema=schema, func=print)


def referring_to(*numbers):
    return {"type": "object", "properties": {f"p{n}": {"$ref": f"#/$defs/d{to}"} for n, to in enumerate(numbers)}}


def test_langchain_does_not_expand_a_tool_without_end(chat):
    doubling = {f"d{n}": referring_to(n + 1, n + 1) for n in range(40)} | {"d40": {"type": "null"}}
    with pytest.raises(InvalidRequestError, match="expanded, but may have 4,000,000"):
        chat.bind_tools([structured_tool(doubling)])


def test_langchain_keeps_the_references_of_a_tool_whose_parts_all_refer_to_each_other(chat):
    definitions = {f"d{n}": referring_to(*range(20)) for n in range(20)}
    (bound,) = chat.bind_tools([structured_tool(definitions)]).kwargs["tools"]
    assert (bound["function"]["name"], bound["function"]["parameters"]["$defs"]) == ("f", definitions)


def test_langchain_refuses_a_schema_that_contains_itself(chat):
    schema = {"type": "array"}
    schema["items"] = schema
    with pytest.raises(InvalidRequestError, match="contains itself"):
        chat.invoke("a", response_format=schema)


def test_langchain_refuses_a_long_chain_of_classes(chat):
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        chat.with_structured_output(classes(600))


def test_llamaindex_refuses_a_long_chain_of_classes():
    llm = pytest.importorskip("llama_index.llms.pagedllm").PagedLLM(tiny.model(), tiny.tokenizer())
    from llama_index.core import PromptTemplate

    with pytest.raises(UnsupportedError, match="nested too deeply"):  # a query engine would swallow a ValueError
        llm.structured_predict(classes(600), PromptTemplate("a"))
