"""Prompts are read more than once, so those from a pipe are saved first."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

STANDARD = Path("-")


@contextmanager
def saved_if_pipe(path: Path) -> Iterator[BinaryIO | None]:
    """The copy has no name, so even a run that is killed leaves no prompts behind."""
    if path != STANDARD and (path.is_file() or path.is_dir() or not path.exists()):
        yield None
        return
    with tempfile.TemporaryFile() as saved:
        with nullcontext(sys.stdin.buffer) if path == STANDARD else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, saved)
        yield saved


def reread(saved: BinaryIO) -> BinaryIO:
    """From its start. Closing the reader leaves `saved` open."""
    return io.BufferedReader(_Reader(saved))


class _Reader(io.RawIOBase):
    """Each keeps its own place in the file that they share."""

    def __init__(self, saved: BinaryIO) -> None:
        self._saved, self._offset = saved, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._saved.seek(self._offset)
        data = self._saved.read(len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
