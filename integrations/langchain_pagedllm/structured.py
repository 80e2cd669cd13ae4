"""LangChain's ways to name a schema or a tool."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool, create_schema_from_function
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass

from pagedllm import InvalidRequestError
from pagedllm.frameworks import check_schema, class_schema, is_record


def json_schema(schema: Any) -> dict[str, Any]:
    """LangChain's conversion cuts recursive models short, and drops the `None` of a TypedDict's fields."""
    if is_pydantic(schema) and not hasattr(schema, "model_json_schema"):
        try:
            return schema.schema()
        except RecursionError as error:
            raise InvalidRequestError(f"The schema of {schema.__name__} is nested too deeply for Pydantic.") from error
    if is_pydantic(schema) or is_record(schema):
        return class_schema(schema)
    if isinstance(schema, Mapping) and not schema.keys() & {"function", "parameters", "input_schema", "inputSchema"}:
        return dict(schema.get("schema", schema))
    return tool_schema(schema)["function"]["parameters"]


def response_schema(response_format: Any) -> dict[str, Any] | None:
    """The schema in OpenAI's `response_format`; `None` if it asks for any JSON object."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind == "json_object":
        return json_schema(response_format["schema"]) if "schema" in response_format else None
    if kind != "json_schema":
        return json_schema(response_format)
    given = response_format.get("json_schema")
    # Taken for a schema, a name alone would allow any value.
    if given is None or (isinstance(given, Mapping) and given.keys() <= {"name", "description", "strict"}):
        raise InvalidRequestError('response_format has no schema. Put it in ["json_schema"]["schema"].')
    return json_schema(given)


def tool_schema(tool: Any) -> dict[str, Any]:
    """As LangChain would write the tool, but from a schema that says all that its arguments must meet."""
    if isinstance(tool, Mapping):
        is_mcp = "inputSchema" in tool and "parameters" not in tool
        return convert_to_openai_tool({**tool, "input_schema": tool["inputSchema"]} if is_mcp else tool)
    if inspect.isroutine(tool):
        tool = create_schema_from_function(
            tool.__name__, tool, filter_args=(), parse_docstring=True, include_injected=False
        )
    if isinstance(tool, BaseTool) and not (isinstance(tool, Tool) and not tool.args_schema):
        source = tool.tool_call_schema
        own = dict(source) if isinstance(source, Mapping) else json_schema(source)
        return _function(tool.name, tool.description, own)
    if is_pydantic(tool) or is_record(tool):
        own = json_schema(tool)
        return _function(own.get("title", tool.__name__), "", own)
    return convert_to_openai_tool(tool)


def _function(name: str, description: str, own: dict[str, Any]) -> dict[str, Any]:
    """LangChain's conversion allows any value where a model refers to itself, so such a model keeps its own schema."""
    if not check_schema("A tool's schema", own):
        check_schema("A tool's schema", own, inlined=True)  # as the conversion will write it
        try:
            return convert_to_openai_tool(StructuredTool(name=name, description=description, args_schema=own))
        except RecursionError:
            pass  # its chain of references is too long to write out, so that one is kept too
    # Templates look for the properties at the top, where such a schema may have only a reference.
    if (root := own.get("$ref", "").removeprefix("#/$defs/")) in own.get("$defs", {}):
        del own["$ref"]
        own |= own["$defs"][root]
    named = {"name": name, "description": description or own.get("description", "")}
    return {"type": "function", "function": {**named, "parameters": own}}


def to_tool_choice(choice: Any, tools: Sequence[Mapping[str, Any]]) -> Any:
    if choice in (None, False):
        return "auto"
    if choice in (True, "any"):
        return "required"
    if not isinstance(choice, str) or choice in ("auto", "none", "required"):
        return choice
    names = [tool.get("function", {}).get("name") for tool in tools]
    if choice not in names:
        raise InvalidRequestError(f"tool_choice is {choice!r}, but the tools are {names}.")
    return {"type": "function", "function": {"name": choice}}


def is_pydantic(schema: Any) -> bool:
    return isinstance(schema, type) and is_basemodel_subclass(schema)
