"""Reading a file of prompts, one at a time."""

import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pagedllm.cli.entries import KINDS, Entry, from_json
from pagedllm.cli.pipes import STANDARD, reread
from pagedllm.cli.table import Table
from pagedllm.errors import InvalidRequestError

_OPEN_ARRAY = re.compile(r'\[\s*(\{\s*("|$)|".*",$)')  # the first of an array's several lines


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    JSON = "json"  # read as the last is: a file's opening tells an array from lines
    CSV = "csv"


_FORMATS = {
    ".txt": Format.TEXT,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSONL),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
}


class Line(NamedTuple):
    number: int  # a line's as an editor shows it, a row's as a spreadsheet does, or an item's in its array
    place: int  # how many prompts come before it, which blank lines do not change
    content: Any  # its text, its cells, or its value


class PromptFile:
    def __init__(
        self,
        path: Path,
        format: Format | None,
        encoding: str,
        column: str | None = None,
        delimiter: str | None = None,
        saved: BinaryIO | None = None,
    ) -> None:
        """Refuses a file that is wrong as a whole. `saved` holds what came through `path`, if that is a pipe."""
        self.name = "Standard input" if path == STANDARD else str(path)
        if saved is None and not path.is_file():
            raise InvalidRequestError(f"{path} is a folder." if path.exists() else f"There is no file {path}.")
        self._path, self._saved, self._encoding, self._column = path, saved, encoding, column
        delimiter = "\t" if delimiter == r"\t" else delimiter  # a tab is hard to type in a shell
        self._format = format or self._format_by_name(path, is_table=bool(column or delimiter))
        if column is not None and self._format is Format.TEXT:
            raise InvalidRequestError(f"--column is for CSV and JSON, but {self.name} is text. Give its --format.")
        if delimiter is not None and (self._format is not Format.CSV or len(delimiter) != 1):
            raise InvalidRequestError("--delimiter must be one character, and is only for CSV.")
        self._table: Table | None = None
        self._array: list[Any] | None = None
        try:
            self._refuse_nuls()
            opening = [text.strip() for _, text in islice(self._not_blank(), 2)]
            if opening and format is None and self._format is not Format.JSONL:
                self._refuse_json(opening)
            if opening and self._format is Format.CSV:
                likeliest = "\t" if path.suffix.lower() == ".tsv" else ","
                self._table = Table(self.name, self._texts, column or "prompt", delimiter, likeliest)
            elif opening and self._format is not Format.TEXT:
                self._read_array(opening)
        except (LookupError, UnicodeError) as error:
            raise InvalidRequestError(f"{self.name} cannot be read with --encoding {encoding}: {error}") from None
        self.count = self.last_number = self._checksum = 0
        self.has_changed = False
        for line in self.lines():
            self.count, self.last_number = line.place + 1, line.number
            self._checksum = self._add(self._checksum, line)
        if not self.count:
            raise InvalidRequestError(f"{self.name} holds no prompts.")

    def is_at(self, path: Path) -> bool:
        return self._saved is None and path.samefile(self._path)

    def lines(self) -> Iterator[Line]:
        """Those that are not blank."""
        numbered: Iterable[tuple[int, Any]] = self._not_blank()
        if self._table is not None:
            numbered = self._table.rows()
        elif self._array is not None:
            numbered = enumerate(self._array, 1)
        return (Line(number, place, content) for place, (number, content) in enumerate(numbered))

    def counted_lines(self) -> Iterator[Line]:
        """Without any that were appended since. At their end, `has_changed` says whether they were the same."""
        checksum = 0
        for line in islice(self.lines(), self.count):
            checksum = self._add(checksum, line)
            yield line
        self.has_changed = checksum != self._checksum

    def entry(self, line: Line) -> Entry:
        if self._array is not None:
            return from_json(line.content, self._column)
        try:
            (line.content if self._table is None else "".join(line.content)).encode()
        except UnicodeEncodeError:
            return Entry({}, problem=f"It is not valid {self._encoding}. Give the file's --encoding, such as cp1252.")
        if self._table is not None:
            return self._table.entry(line.content)
        if self._format is Format.TEXT:
            return Entry({}, "prompt", line.content)
        try:
            return from_json(json.loads(line.content, strict=False), self._column)
        except json.JSONDecodeError as error:
            return Entry({}, problem=f"It is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}.")
        except (ValueError, RecursionError) as error:
            return Entry({}, problem=f"Its JSON cannot be read: {error}.")

    def _add(self, checksum: int, line: Line) -> int:
        return checksum if self._array is not None else zlib.crc32(ascii(line).encode(), checksum)

    def _format_by_name(self, path: Path, is_table: bool) -> Format:
        if not path.suffix:
            return Format.CSV if is_table else Format.TEXT
        if (format := _FORMATS.get(path.suffix.lower())) is None:
            raise InvalidRequestError(
                f"{path} is not named .txt, .jsonl, .json or .csv. If it is one of those, give --format text, "
                "jsonl, json or csv. Save a spreadsheet as CSV first."
            )
        return format

    def _texts(self, errors: str = "surrogateescape") -> Iterator[str]:
        """Unlike `splitlines`, a file does not end a line at U+2028 or a form feed.

        Bytes that cannot be decoded are kept, so that they fail only their own line.
        """
        source = self._path.open("rb") if self._saved is None else reread(self._saved)
        with source, io.TextIOWrapper(source, self._encoding, errors) as file:
            for text in file:
                yield text.lstrip("\ufeff")  # files that were joined have marks in the middle

    def _not_blank(self) -> Iterator[tuple[int, str]]:
        return ((number, text.removesuffix("\n")) for number, text in enumerate(self._texts(), 1) if text.strip())

    def _refuse_nuls(self) -> None:
        for number, text in enumerate(self._texts(), 1):
            if "\0" in text and number <= 2:  # the first line of UTF-16 may have none before its end
                raise InvalidRequestError(
                    f"{self.name} has NUL characters from line {number} on, so it is not {self._encoding} text. Some "
                    "or all of it may be UTF-16, as PowerShell's > and >> write. Save it as UTF-8, or if all of it "
                    "is, give --encoding utf-16."
                )
            if "\0" in text:
                raise InvalidRequestError(
                    f"{self.name} has NUL characters on line {number}, which is not {self._encoding} text. "
                    "PowerShell's >> does that: it appends UTF-16. Remove those lines, and add them again with "
                    "Add-Content -Encoding utf8."
                )

    def _refuse_json(self, opening: list[str]) -> None:
        """Read as text, each of its lines would be answered, with the braces and the other fields."""
        first = opening[0]
        if (value := _parsed(first) if first[0] in "[{" else None) is None:
            is_json = first in ("[", "{") or _OPEN_ARRAY.match(first) is not None
        else:  # a name such as .txt is a sign of text, and a pipe gives none
            is_json = self._saved is not None or self._format is Format.CSV or _is_prompts(value, len(opening) == 1)
        if is_json:
            raise InvalidRequestError(
                f"{self.name} would be read as {self._format}, but begins as JSON. Give --format jsonl or "
                f"--format {self._format}."
            )

    def _read_array(self, opening: list[str]) -> None:
        """If the file is one."""
        first = opening[0]
        if first[0] == "[" and (_parsed(first) is None or len(opening) == 1):
            try:
                self._array = json.loads("".join(self._texts("strict")), strict=False)
            except (json.JSONDecodeError, RecursionError) as error:
                raise InvalidRequestError(f"{self.name} begins as a JSON array, but is not one: {error}.") from None
        elif first == "{":
            raise InvalidRequestError(
                f"{self.name} spreads an object over several lines. Give each one a line, as jq -c . does, or put "
                "them in an array."
            )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _is_prompts(value: Any, alone: bool) -> bool:
    items = value if isinstance(value, list) else [value]
    texts = alone and bool(items) and all(isinstance(item, str) for item in items)
    return texts or any(isinstance(item, dict) and item.keys() & {*KINDS, "custom_id"} for item in items)
