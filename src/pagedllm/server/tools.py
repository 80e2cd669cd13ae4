"""The tools that a request offers."""

from typing import Any

from pagedllm.server.fields import Fields
from pagedllm.text.chat.tools import ToolChoice, make_offer
from pagedllm.text.chat.writing import Chat
from pagedllm.text.forms.form import form_of
from pagedllm.text.replies.call_reader import CallReader


def read(body: Fields) -> tuple[list[dict[str, Any]], ToolChoice]:
    given = body.take("tools", list, default=[])
    for index, tool in enumerate(given):
        _check(Fields(tool, f"tools[{index}]"))
    # As they came, since the template prints their keys in that order.
    functions = [{key: value for key, value in tool["function"].items() if value is not None} for tool in given]
    return [{"type": "function", "function": function} for function in functions], _choice(body)


def strict_form(tokenizer: Any, chat: Chat) -> dict[str, str] | None:
    """Where the model may choose a strict tool, a form for its answer: any text that is not a call.

    `LLM` holds calls to their schemas only if the answer has a form too.
    """
    if chat.tool_choice != "auto" or not any(tool["function"].get("strict") for tool in chat.tools or ()):
        return None
    offer = make_offer(chat.tools, "auto", chat.parallel_tool_calls)
    assert offer is not None
    reader = CallReader(form_of(tokenizer), offer, constrained=True)
    bare = rf'\{{\s*"name":\s*"({"|".join(map(_pattern, offer.names))})"'
    starts = {
        bare if start.startswith(("{", "[")) and not reader.marked else _pattern(start) for start in reader.starts
    }
    return {"grammar": f"start: TEXT\nTEXT: /\\S(?s:.*)/ & ~/(?s:.*({'|'.join(sorted(starts))}).*)/"}


def _pattern(text: str) -> str:
    """All in escapes, since a grammar that spells an added token lets every pattern match such tokens."""
    return "".join(f"\\U{ord(character):08x}" for character in text)


def _check(tool: Fields) -> None:
    with tool, tool.inner("function") as function:
        tool.choice("type", "function")
        tool.drop("cache_control")
        function.need("name", str)
        for name, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            function.take(name, kind)


def _choice(body: Fields) -> ToolChoice:
    given = body.take("tool_choice", str, dict, default="auto")
    if isinstance(given, str):
        return given
    with Fields(given, "tool_choice") as choice, choice.inner("function") as function:
        choice.choice("type", "function")
        return {"type": "function", "function": {"name": function.need("name", str)}}
