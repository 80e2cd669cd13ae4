"""Reading a file of prompts, a line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pagedllm.errors import InvalidRequestError

_KINDS = {"prompt": str, "messages": list, "prompt_token_ids": list}


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


_FORMATS = {"": Format.TEXT, ".txt": Format.TEXT, **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSONL)}


class Line(NamedTuple):
    number: int  # as an editor shows it
    place: int  # how many prompts come before it, which blank lines do not change
    text: str


@dataclass(frozen=True)
class Entry:
    """What a line says. One that cannot be run has a `problem`, and keeps what `fields` could be read."""

    fields: dict[str, Any]
    kind: str = ""
    prompt: Any = None
    problem: str | None = None


class PromptFile:
    def __init__(self, path: Path, format: Format | None, encoding: str) -> None:
        """Refuses a file that is wrong as a whole."""
        if not path.is_file():
            raise InvalidRequestError(
                f"{path} is not a regular file. Save the prompts in one, as they are read more than once."
                if path.exists()
                else f"There is no file {path}."
            )
        if (chosen := format or _FORMATS.get(path.suffix.lower())) is None:
            raise InvalidRequestError(
                f"{path} is named neither .txt nor .jsonl. If it has a prompt on each line, "
                "give --format text or --format jsonl."
            )
        self.path, self._format, self._encoding = path, chosen, encoding
        try:
            opening = [line.text for line in islice(self.lines(), 2)]
            self._check_opening(opening, by_name=format is None)
            self.count = self.last_number = 0
            for line in self.lines():
                self.count, self.last_number = line.place + 1, line.number
        except (LookupError, UnicodeError) as error:
            raise InvalidRequestError(f"{path} cannot be read with --encoding {encoding}: {error}") from None

    def lines(self) -> Iterator[Line]:
        """Those that are not blank. Unlike `splitlines`, a file does not end a line at U+2028 or a form feed."""
        # Bytes that cannot be decoded are kept, so that they fail only their own line.
        with self.path.open(encoding=self._encoding, errors="surrogateescape") as file:
            place = 0
            for number, text in enumerate(file, 1):
                text = text.removesuffix("\n").lstrip("\ufeff")  # files that were joined have marks in the middle
                if text.strip():
                    yield Line(number, place, text)
                    place += 1

    def entry(self, line: Line) -> Entry:
        try:
            line.text.encode()
        except UnicodeEncodeError:
            return Entry({}, problem=f"It is not valid {self._encoding}. Give the file's --encoding, such as cp1252.")
        if self._format is Format.TEXT:
            return Entry({}, "prompt", line.text)
        try:
            return _entry(json.loads(line.text, strict=False))
        except json.JSONDecodeError as error:
            return Entry({}, problem=f"It is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}.")
        except (ValueError, RecursionError) as error:
            return Entry({}, problem=f"Its JSON cannot be read: {error}.")

    def _check_opening(self, opening: list[str], by_name: bool) -> None:
        if not opening:
            raise InvalidRequestError(f"{self.path} holds no prompts.")
        if any("\0" in text for text in opening):
            raise InvalidRequestError(
                f"{self.path} is not {self._encoding} text. Give its --encoding, such as utf-16, or save it as UTF-8."
            )
        first = opening[0].strip()
        value = _parsed(first)
        if self._format is Format.TEXT:
            if by_name and (first in ("[", "{") or (first[0] in "[{" and _holds_prompts(value))):
                raise InvalidRequestError(
                    f"{self.path} is named as text, but begins as JSON. Give --format jsonl or --format text."
                )
        elif first[0] == "[" and (value is None or len(opening) == 1):
            raise InvalidRequestError(
                f"{self.path} is a JSON array, but each prompt must be a line of its own. Convert it with jq -c '.[]'."
            )
        elif first == "{":
            raise InvalidRequestError(
                f"{self.path} spreads an object over several lines, but each must have one. Convert it with jq -c ."
            )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _holds_prompts(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and item.keys() & _KINDS for item in items)


def _entry(value: Any) -> Entry:
    value = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return Entry({}, problem="It must be a JSON string or object.")
    fields = {name: item for name, item in value.items() if name not in _KINDS}
    # A table's export gives every row every column, as null where it has none.
    kinds = [kind for kind in _KINDS if value.get(kind) is not None]
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        return Entry(fields, problem=f'It needs one of "prompt", "messages" and "prompt_token_ids", but has {found}.')
    kind, prompt = kinds[0], value[kinds[0]]
    if kind == "prompt" and prompt and isinstance(prompt, list) and isinstance(prompt[0], dict):  # as in TRL's data
        kind = "messages"
    if not (isinstance(prompt, _KINDS[kind]) and prompt):
        expected = "a string" if kind == "prompt" else "a list"
        return Entry(fields, problem=f'Its "{kind}" must be {expected} that is not empty.')
    if kind == "messages":
        prompt = [_without_nulls(message) for message in prompt]
    return Entry(fields, kind, prompt)


def _without_nulls(message: Any) -> Any:
    """Templates ask whether a field is there, and would print a null."""
    if not isinstance(message, dict):
        return message
    return {name: item for name, item in message.items() if item is not None or name == "content"}
