"""What the tools' schemas say about the arguments of a call that is not JSON."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pagedllm.text.forms.values import JSON, kinds_of, typed

_OPEN = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}  # each may name further properties


class Signatures:
    """Of a tool that it does not know, it believes anything."""

    def __init__(
        self, schemas: Iterable[Mapping[str, Any]] = (), is_json: Callable[[Any, Any], bool] | None = None
    ) -> None:
        """`is_json` is given where a grammar wrote the calls. It says so of an argument's schema, and its root."""
        self._roots = {each["function"]["name"]: each["function"].get("parameters") or {} for each in schemas}
        self._is_json, self.are_enforced = is_json, is_json is not None

    def __contains__(self, name: str) -> bool:
        return name in self._roots or not self._roots

    def keys(self, name: str) -> Mapping[str, Any]:
        """The named arguments, with their schemas."""
        return self._root(name).get("properties") or {}

    def takes(self, name: str, key: str) -> bool:
        root, keys = self._root(name), self.keys(name)
        return key in keys or not keys or bool(root.get("additionalProperties") or root.keys() & _OPEN)

    def missing(self, name: str, given: Collection[str]) -> list[str]:
        return [key for key in self._root(name).get("required") or () if key not in given]

    def is_json(self, name: str, key: str) -> bool:
        """Whether the argument cannot be plain text."""
        schema, root = self.keys(name).get(key), self._root(name)
        if self._is_json is not None:
            return self._is_json(schema, root)
        return bool(kinds := kinds_of(schema, root)) and "string" not in kinds

    def typed(self, name: str, key: str, text: str) -> Any:
        """The value of an argument that was written with no quotes."""
        if self.are_enforced and self.is_json(name, key):
            return JSON.decode(text)
        return typed(text, kinds_of(self.keys(name).get(key), self._root(name)))

    def _root(self, name: str) -> Mapping[str, Any]:
        root: Mapping[str, Any] = self._roots.get(name, {})
        return root


def stray(key: str, is_repeated: bool) -> ValueError:
    """The model may have made the argument up, or a string before it may spell it. Either guess could be wrong."""
    fault = "comes twice" if is_repeated else "is no argument of the tool"
    return ValueError(f"{key} {fault}, and may be part of a value before it")
