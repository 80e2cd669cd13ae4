"""What one prompt of a file says, in JSON's terms."""

from dataclasses import dataclass
from typing import Any

from pagedllm.text.chat.content import is_image

KINDS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
# Of a body: they say whose it is, and nothing of its answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
_NULS = (
    "Its text has NUL characters (\\u0000), as when UTF-16 has been read as UTF-8. Remove them, or convert it again."
)


@dataclass(frozen=True)
class Entry:
    """One that cannot be run has a `problem`, and keeps what `fields` could be read."""

    fields: dict[str, Any]
    kind: str = ""
    prompt: Any = None
    problem: str | None = None
    body: dict[str, Any] | None = None  # the settings of one of OpenAI's batch lines

    @property
    def has_images(self) -> bool:
        return self.kind == "messages" and any(map(is_image, _parts(self.prompt)))


def from_json(value: Any, column: str | None = None) -> Entry:
    """With `column`, that field holds the prompt."""
    value = {column or "prompt": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return Entry({}, problem="It must be a JSON string or object.")
    if column is not None:
        fields = {name: item for name, item in value.items() if name != column}
        if column not in value:
            return Entry(fields, problem=f'It has no field "{column}".')
        return _checked(fields, "prompt", value[column], column)
    fields = {name: item for name, item in value.items() if name not in KINDS}
    kinds = _kinds(value)
    if not kinds and isinstance(value.get("body"), dict):
        return _batch_line(fields)
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none. --column names another field"
        return Entry(fields, problem=f'It needs one of "prompt", "messages" and "prompt_token_ids", but has {found}.')
    return _checked(fields, kinds[0], value[kinds[0]], kinds[0])


def _kinds(value: dict[str, Any]) -> list[str]:
    """A table's export gives every row every column, as null where it has none."""
    return [kind for kind in KINDS if value.get(kind) is not None]


def _checked(fields: dict[str, Any], kind: str, prompt: Any, name: str, body: dict[str, Any] | None = None) -> Entry:
    if kind == "prompt" and prompt and isinstance(prompt, list) and isinstance(prompt[0], dict):  # as in TRL's data
        kind = "messages"
    if not (isinstance(prompt, KINDS[kind]) and prompt):
        expected = "a string" if kind == "prompt" else "a list"
        return Entry(fields, problem=f'Its "{name}" must be {expected} that is not empty.')
    if kind == "messages":
        prompt = [_without_nulls(message) for message in prompt]
    return Entry(fields, kind, prompt, _NULS if _has_nuls(prompt) else None, body)


def _has_nuls(prompt: Any) -> bool:
    """JSON can spell one, where the file itself has none."""
    texts = (
        [prompt] if isinstance(prompt, str) else [*_contents(prompt), *(part.get("text") for part in _parts(prompt))]
    )
    return any(isinstance(text, str) and "\0" in text for text in texts)


def _contents(messages: list[Any]) -> list[Any]:
    return [message.get("content") for message in messages if isinstance(message, dict)]


def _parts(messages: list[Any]) -> list[dict[str, Any]]:
    lists = (content for content in _contents(messages) if isinstance(content, list))
    return [part for content in lists for part in content if isinstance(part, dict)]


def _batch_line(fields: dict[str, Any]) -> Entry:
    body = {name: item for name, item in fields.pop("body").items() if item is not None}
    method, url = fields.pop("method", None), fields.pop("url", None)
    fields |= {name: body.pop(name) for name in _LABELS if name in body and name not in fields}
    kinds = [kind for kind in _URLS.values() if kind in body]
    if method not in (None, "POST"):
        return Entry(fields, problem=f'Its "method" must be POST, but is {method!r}.')
    if url not in (None, *_URLS):
        return Entry(fields, problem=f'Its "url" must be {" or ".join(_URLS)}, but is {url!r}.')
    if len(kinds) != 1 or (url is not None and kinds != [_URLS[url]]):
        expected = 'one of "messages" and "prompt"' if url is None else f'"{_URLS[url]}" for {url}'
        return Entry(fields, problem=f'Its "body" needs {expected}, but has {" and ".join(kinds) or "none"}.')
    kind, prompt = kinds[0], body.pop(kinds[0])
    if kind == "prompt" and isinstance(prompt, list) and prompt:
        if not isinstance(prompt[0], int):
            return Entry(fields, problem='Its "prompt" must be text or token ids. Give each prompt a line of its own.')
        kind = "prompt_token_ids"
    return _checked(fields, kind, prompt, kinds[0], body)


def _without_nulls(message: Any) -> Any:
    """Templates ask whether a field is there, and would print a null."""
    if not isinstance(message, dict):
        return message
    return {name: item for name, item in message.items() if item is not None or name == "content"}
