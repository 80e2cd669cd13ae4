"""What became of one process's calls. It is saved after each, since a pool's workers end without notice."""

import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FrameType
from weakref import WeakKeyDictionary

from pagedllm.backend.run import closing
from pagedllm.engine.lifecycle.registry import Attachment


class Tally:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._lock = threading.Lock()
        self._tables: dict[str, Counter[str]] = defaultdict(Counter)
        self._seen: WeakKeyDictionary[Attachment, tuple[int, int]] = WeakKeyDictionary()

    def watch(self, held: Attachment) -> None:
        """Its earlier steps are not this run's."""
        with self._lock:
            self._seen.setdefault(held, (held.counters.steps, held.counters.chunks))

    def count(self, table: str, name: str = "") -> None:
        with self._lock:
            self._tables[table][name] += 1
            if table != "passes":
                self._tables["processes"][self._name] = 1
            closing.save(self.folder, self._name, self._tables)

    def count_steps(self, held: Attachment) -> None:
        """Those since the last call ended go to the library that made this one."""
        stack = modules_from(sys._getframe())
        known = (name for module in stack for name in closing.CALLERS if name and module.startswith(name))
        caller = ["", *known][-1]  # the outermost, since one wrapper may hold another
        with self._lock:
            now = held.counters.steps, held.counters.chunks
            for table, new, old in zip(("steps", "chunks"), now, self._seen.get(held, now), strict=True):
                self._tables[table][caller] += new - old
            self._seen[held] = now
            closing.save(self.folder, self._name, self._tables)


def modules_from(frame: FrameType | None) -> Iterator[str]:
    """Those of a frame and of its callers."""
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
