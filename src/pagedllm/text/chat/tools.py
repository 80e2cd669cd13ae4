"""The tools that a chat offers, and the calls in its history, in one shape."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from pagedllm.checks import require
from pagedllm.errors import InvalidRequestError
from pagedllm.text.sizes import check_count, check_data

Tool = Mapping[str, Any] | Any  # a schema, or a function with type hints and a docstring
ToolChoice = str | Mapping[str, Any]

_MOST_TOOLS = 2_000


@dataclass(frozen=True)
class Offer:
    """`schemas` are in OpenAI's shape. The answer must call one of `forced`, if there are any."""

    schemas: list[dict[str, Any]]
    forced: list[dict[str, Any]]
    several: bool | None

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]


def make_offer(tools: Sequence[Tool] | None, choice: ToolChoice | None, several: bool | None) -> Offer | None:
    check_data("The list of tools", [tools, choice])
    require(tools is None or isinstance(tools, list | tuple), "tools", "a list", tools)
    check_count("The list of tools", len(tools or ()), "tools", _MOST_TOOLS)
    schemas = [_schema(tool) for tool in tools or ()]
    functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
    if len(functions) < len(schemas):
        raise InvalidRequestError("Two of the tools have the same name.")
    if choice == "none" or (choice in ("auto", None) and not schemas):
        return None
    if not schemas:
        raise InvalidRequestError(f"tool_choice is {choice!r}, but there are no tools.")
    if choice in ("auto", None, "required"):
        return Offer(schemas, list(functions.values()) if choice == "required" else [], several)
    named = choice.get("function") if isinstance(choice, Mapping) else None
    name = named.get("name") if isinstance(named, Mapping) else choice
    expected = f'"auto", "none", "required" or one of the tools ({", ".join(functions)})'
    require(isinstance(name, str) and name in functions, "tool_choice", expected, choice)
    return Offer(schemas, [functions[name]], False)


def with_parsed_calls(name: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's API holds a call's arguments as JSON text, which templates would quote again."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = []
    for call in message["tool_calls"]:
        try:
            call = call if isinstance(call, Mapping) else vars(call)
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            parsed = {
                "name": function["name"],
                "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
            }
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise InvalidRequestError(f"{name} has a tool call that cannot be read: {error!r}.") from error
        calls.append({"type": "function", "function": parsed} | ({"id": call["id"]} if "id" in call else {}))
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def one_call_a_turn(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Each of a turn's calls as a turn of its own, followed by its result."""
    rest, turns = deque(messages), []
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(message)
            continue
        results: dict[int, Mapping[str, Any]] = {}
        places: defaultdict[str, deque[int]] = defaultdict(deque)  # of the results, by the id of their call
        while rest and rest[0]["role"] == "tool":
            result = rest.popleft()
            places[repr(result["tool_call_id"]) if "tool_call_id" in result else ""].append(len(results))
            results[len(results)] = result
        for index, call in enumerate(calls):
            turns.append({**({"role": message["role"], "content": ""} if index else message), "tool_calls": [call]})
            # Results may come in any order; without ids, they are in that of the calls.
            if own := places[repr(call.get("id"))] or places[""]:
                turns.append(results.pop(own.popleft()))
        turns += results.values()
    return turns


def _schema(tool: Tool) -> dict[str, Any]:
    if callable(tool) and not isinstance(tool, type):
        try:
            tool = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise InvalidRequestError(f"A function in tools cannot be described: {error}") from error
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    expected = 'a function, or a schema like {"type": "function", "function": {"name": ..., "parameters": ...}}'
    require(isinstance(function, Mapping) and isinstance(function.get("name"), str), "A tool", expected, tool)
    assert function is not None
    for shape in "inputSchema", "input_schema":  # MCP's and Anthropic's, whose other keys are not for the model
        if shape in function and "parameters" not in function:
            named = {key: function[key] for key in ("name", "description") if function.get(key) is not None}
            function = named | {"parameters": function[shape]}
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}
