"""Reading a request's JSON so that no field goes unread."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from pagedllm.server.errors import ApiError, bad
from pagedllm.server.limits import MOST_VALUES

_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "an array", dict: "an object"}
_SHOWN = 80  # characters of a client's own text in an error


def parse(body: bytes) -> "Fields":
    if sum(map(body.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise ApiError(413, f"A request's body may have at most {MOST_VALUES:,} commas and opening brackets.")
    try:
        given = json.loads(body, parse_constant=_refuse_constant, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return Fields(given)


def shown(value: Any) -> str:
    return repr(value)[:_SHOWN]


class Fields:
    """A JSON object, in which null means absent. Leaving its `with` block refuses any field that was not taken."""

    def __init__(self, given: Any, path: str = "") -> None:
        if not isinstance(given, dict):
            raise bad(path, "must be an object.")
        self._left = {name: value for name, value in given.items() if value is not None}
        self._path = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and self._left:
            raise bad(self.path(next(iter(self._left))[:_SHOWN]), "is not a field that this server knows. Remove it.")

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        value = self._left.pop(name, None)
        if value is not None and kinds and type(value) not in kinds:
            raise bad(self.path(name), f"must be {' or '.join(_KINDS[kind] for kind in kinds)}.")
        return default if value is None else value

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.take(name, *kinds)) is None:
            raise bad(self.path(name), "is required.")
        return value

    def choice(self, name: str, *allowed: str, default: str | None = None) -> str:
        value: str = self.need(name, str) if default is None else self.take(name, str, default=default)
        if value not in allowed:
            raise bad(self.path(name), f"must be {' or '.join(map(repr, allowed))}, but is {shown(value)}.")
        return value

    def count(self, name: str, least: int, most: int) -> int | None:
        value: int | None = self.take(name, int)
        if value is not None and not least <= value <= most:
            raise bad(self.path(name), f"must be from {least} to {most}, but is {shown(value)}.")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, default={}), self.path(name))

    def each(self, name: str) -> Iterator["Fields"]:
        return objects(self.take(name, list, default=[]), self.path(name))

    def drop(self, *names: str) -> None:
        """For those that cannot change an answer."""
        for name in names:
            self.take(name)

    def refuse(self, reasons: Mapping[str, tuple[Any, str]]) -> None:
        """Each name has the value that asks for nothing, and what to say of any other."""
        for name, (neutral, advice) in reasons.items():
            if self.take(name) not in (None, neutral):
                raise bad(self.path(name), f"is not supported. {advice}")


def objects(items: list[Any], path: str) -> Iterator[Fields]:
    return (Fields(item, f"{path}[{index}]") for index, item in enumerate(items))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value:
            raise ValueError(f"an object has {shown(name)} twice.")
    return found
