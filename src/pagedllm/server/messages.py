"""A client's messages, written afresh, so that nothing in them can name a file or a host to `LLM`."""

from typing import Any

from pagedllm.server.errors import bad
from pagedllm.server.fields import Fields, objects

_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
_REFUSED = {
    "audio": (None, "Messages hold text and images."),
    "function_call": (None, "Use tool_calls."),
    "refusal": ("", "Put its text in content."),
}


def read(body: Fields) -> list[dict[str, Any]]:
    if not (messages := list(map(_message, body.each("messages")))):
        raise bad("messages", "must hold one or more messages.")
    return messages


def _message(given: Fields) -> dict[str, Any]:
    with given:
        role = given.choice("role", "system", "developer", "user", "assistant", "tool")
        content = (
            given.take("content", str, list, default="") if role == "assistant" else given.need("content", str, list)
        )
        if isinstance(content, list):
            content = list(map(_part, objects(content, given.path("content"))))
        message = {"role": "system" if role == "developer" else role, "content": content}
        message["name"] = given.take("name", str)
        given.drop(*_CACHE_HINTS)
        if role == "tool":
            message["tool_call_id"] = given.take("tool_call_id", str)
        if role == "assistant":
            given.refuse(_REFUSED)
            given.drop("annotations", "parsed")  # what OpenAI's client adds to a reply
            message |= {key: given.take(key, str) for key in ("reasoning", "reasoning_content")}
            message["tool_calls"] = list(map(_call, given.each("tool_calls")))
        return {key: value for key, value in message.items() if value is not None}


def _part(given: Fields) -> dict[str, Any]:
    with given:
        given.drop(*_CACHE_HINTS)
        if given.choice("type", "text", "image_url") == "text":
            return {"type": "text", "text": given.need("text", str)}
        with given.inner("image_url") as image:
            image.choice("detail", "auto", "high", default="auto")  # the processor always has the whole image
            if not (url := image.need("url", str)).startswith("data:"):
                raise bad(image.path("url"), "must be a data URL. The server opens no path and no other URL.")
            return {"type": "image", "image": url}


def _call(given: Fields) -> dict[str, Any]:
    with given, given.inner("function") as function:
        given.choice("type", "function", default="function")
        given.drop("index")
        function.drop("parsed_arguments")
        call = {"function": {"name": function.need("name", str), "arguments": function.take("arguments", str, dict)}}
        return call if (call_id := given.take("id", str)) is None else {**call, "id": call_id}
