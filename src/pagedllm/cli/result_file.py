"""The JSON Lines of `pagedllm generate --input`: a stored format, which docs/cli.md describes."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pagedllm.cli.prompt_file import Line, PromptFile
from pagedllm.errors import InvalidRequestError

_OWN_FIELDS = ("pagedllm", "line", "text", "finish_reason", "prompt_tokens", "generated_tokens", "error")
_STAMP = re.compile(r"1:([0-9a-f]{12}):([0-9a-f]{12})")
_OPENING = b'{"pagedllm": "1:'
# JSON allows these in a string, but terminals obey the controls, and many readers end a line at the others.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def encode(settings: str, source: str, number: int, fields: dict[str, Any], result: dict[str, Any]) -> bytes:
    """One result. `settings` and `source` are the digests of the run and of the line."""
    record: dict[str, Any] = {"pagedllm": f"1:{settings}:{source}", "line": number}
    for name, value in fields.items():
        key = name
        while key in _OWN_FIELDS or key in record or (key != name and key in fields):
            key = f"input_{key}"
        record[key] = value
    for name, value in result.items():
        key = name
        # An input's "reasoning" keeps its name, as in the lines that a file may have from before there was this field.
        while key in record:
            key = f"generated_{key}"
        record[key] = value
    text = json.dumps(record, ensure_ascii=False).translate(_ESCAPES)
    return f"{text}\n".encode(errors="backslashreplace")  # half a surrogate pair becomes JSON's own escape


class _Record(NamedTuple):
    settings: str
    source: str
    number: int
    failed: bool


class LineSet:
    """Line numbers, in a bit each."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self.count = 0

    def add(self, number: int) -> None:
        self._bits.extend(bytes(max(0, number // 8 + 1 - len(self._bits))))
        self._bits[number // 8] |= 1 << number % 8
        self.count += 1

    def __contains__(self, number: int) -> bool:
        return number // 8 < len(self._bits) and bool(self._bits[number // 8] >> number % 8 & 1)


class ResultFile:
    """A file that is new, or that earlier runs of the same command wrote. It is locked until `closing` ends."""

    def __init__(self, path: Path, prompts: PromptFile, closing: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{path} is not a regular file. Without --output, results go to standard output.")
        if path.exists() and prompts.is_at(path):
            raise InvalidRequestError(f"{path} is the input. Give another --output.")
        self._path, self._prompts, self._closing = path, prompts, closing
        self._file = self._open()
        self._tidy = True
        self.settings: set[str] = set()  # the digests that `done` has found

    def done(self, settings: Container[str], source: Callable[[Line], str]) -> LineSet:
        """The lines that have answers, which must be answers to these lines, with one of these digests."""
        done, balance = LineSet(), 0  # what the two files' digests differ by, which needs no table of them
        for text, record in self._records():
            self._tidy &= record is not None and not record.failed and text.endswith(b"\n")
            if record is None or record.failed:
                continue
            if record.settings not in settings:
                raise self._refusal("holds answers from another model or other settings")
            if record.number > self._prompts.last_number:
                raise self._refusal(f"answers line {record.number}, which {self._prompts.name} does not have")
            if record.number in done:
                raise self._refusal(f"answers line {record.number} twice")
            done.add(record.number)
            self.settings.add(record.settings)
            balance ^= int(record.source, 16)
        for line in self._prompts.lines() if done.count else ():
            if line.number in done:
                balance ^= int(source(line), 16)
        if balance:
            raise self._refusal(f"answers other prompts than are on those lines of {self._prompts.name} now")
        return done

    def for_appending(self) -> BinaryIO:
        """After `done`. Errors and a half-written line are dropped, so that each line ends up with one result."""
        if not self._tidy:
            path = self._path.resolve()
            handle, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
            try:
                with open(handle, "wb") as kept:
                    for text, record in self._records():
                        if record is not None and not record.failed:
                            kept.write(text.rstrip() + b"\n")
                    kept.flush()
                    os.fsync(handle)
                shutil.copymode(path, name)
                if sys.platform == "win32":  # which cannot replace an open file
                    self._file.close()
                os.replace(name, path)
            finally:
                Path(name).unlink(missing_ok=True)
            self._file = self._open()
        return self._file

    def _open(self) -> BinaryIO:
        file = self._closing.enter_context(self._path.open("ab"))
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequestError(f"Another run is writing to {self._path}. Wait for it to end.") from None
            except OSError:
                pass  # some clusters' file systems have no locks
        return file

    def _records(self) -> Iterator[tuple[bytes, _Record | None]]:
        """`None` stands for a last line that was cut short, or that a loss of power left as zeros."""
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if (record := _record(text)) is not None:
                    yield text, record
                elif not text.endswith(b"\n") and _OPENING.startswith(text.rstrip(b"\0")[: len(_OPENING)]):
                    yield text, None
                elif text.strip():
                    raise self._refusal(f"has something on line {number} that is not a result of pagedllm generate")

    def _refusal(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._path} {cause}, and is left as it is. Give another --output.")


def _record(text: bytes) -> _Record | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict) or (stamp := _STAMP.fullmatch(str(value.get("pagedllm")))) is None:
        return None
    if type(number := value.get("line")) is not int or number < 1:
        return None
    return _Record(stamp[1], stamp[2], number, value.get("error") is not None)
