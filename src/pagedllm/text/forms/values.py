"""Reading a call's arguments where they are not JSON."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ATOM = re.compile(r"[^\s,:=()\[\]{}]+")
_KEY = re.compile(r"[^,:=()\[\]{}]+")
_SPACE = re.compile(r"\s*")
_AFTER_STRING = re.compile(r"\s*(?:[,:)\]}]|\Z)")
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Literals:
    """Values as JSON or Python writes them, with keys that need no quotes. Any fault is a `ValueError`."""

    def __init__(self, text: str, place: int = 0, quote: str = "") -> None:
        """`quote` is one more kind of quotation mark."""
        self._text, self.place, self._quote = text, place, quote

    def members(self, closing: str) -> dict[str, Any]:
        found = {}
        while not self.takes(closing):
            key = self.key()
            found[key] = self.value()
            self.takes(",")
        return found

    def key(self) -> str:
        """With the sign after it."""
        key = self._string()
        key = self._match(_KEY).strip() if key is None else key
        if not (self.takes(":") or self.takes("=")):
            raise ValueError(f"{key} has no value")
        return key

    def value(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self.takes("{"):
            return self.members("}")
        for opening in "[(":
            if self.takes(opening):
                items = []
                while not self.takes(_CLOSING[opening]):
                    items.append(self.value())
                    self.takes(",")
                return items
        atom = self._match(_ATOM)
        return _WORDS[atom.lower()] if atom.lower() in _WORDS else json.loads(atom)

    def _string(self) -> str | None:
        if len(self._quote) > 1 and self.takes(self._quote):
            start, end = self.place, self._text.index(self._quote, self.place)
            self.place = end + len(self._quote)
            if not _AFTER_STRING.match(self._text, self.place):
                raise ValueError(f"a string goes on after {self._quote}")
            return self._text[start:end]
        for quote in "\"'":
            if self.takes(quote):
                # Only a quotation mark that a delimiter follows is the last.
                escaped = re.compile(rf"(?:\\.|[^\\])*?{quote}(?={_AFTER_STRING.pattern})", re.DOTALL)
                return unescaped(self._match(escaped, skip=False)[:-1], quote)
        return None

    def takes(self, text: str) -> bool:
        self._match(_SPACE, skip=False)
        found = self._text.startswith(text, self.place)
        self.place += len(text) * found
        return found

    def _match(self, pattern: re.Pattern[str], skip: bool = True) -> str:
        if skip:
            self._match(_SPACE, skip=False)
        if (found := pattern.match(self._text, self.place)) is None:
            raise ValueError(f"its arguments cannot be read from {self._text[self.place : self.place + 20]!r} on")
        self.place = found.end()
        return found[0]


def unescaped(body: str, quote: str) -> str:
    with contextlib.suppress(ValueError):
        return str(JSON.decode(f'"{body}"'))
    try:
        return str(ast.literal_eval(quote * 3 + body + " " + quote * 3))[:-1]
    except SyntaxError as error:
        raise ValueError(f"a string is malformed: {error.msg}") from error


def typed(text: str, kinds: set[str]) -> Any:
    """An argument that was written with no quotes, as one of the JSON types that its schema allows, if it names any."""
    with contextlib.suppress(ValueError, RecursionError):
        value = (reader := Literals(text.strip())).value()
        kind = _KINDS.get(type(value), "null")
        allowed = kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds
        if reader.place == len(text.strip()) and kind != "string" and allowed:
            return value
    return text


def kinds_of(schema: Any, root: Mapping[str, Any], depth: int = 16) -> set[str]:
    """The JSON types that `schema` allows; none if it does not say."""
    if not isinstance(schema, Mapping) or not depth:
        return set()
    named = schema.get("type") or []
    kinds = {named} if isinstance(named, str) else set(named)
    values = [schema["const"]] if "const" in schema else schema.get("enum") or ()
    kinds |= {_KINDS.get(type(value), "null") for value in values} | ({"null"} if schema.get("nullable") else set())
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), target(schema, root)):
        kinds |= kinds_of(inner, root, depth - 1)
    return kinds


def target(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Any:
    """What its `$ref` names, if it has one."""
    found: Any = root if "$ref" in schema else None
    for step in str(schema.get("$ref", "")).split("/")[1:]:
        found = found.get(step) if isinstance(found, Mapping) else None
    return found
