"""A thread that lives only while there is work, and the queue through which callers give it some.

Ctrl-C can land on any bytecode of a caller. So a caller holds no lock that this thread needs, and does not start it
either: all that it does is put a letter in a queue and start a bare thread, each of which is one call into C.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from pagedllm.stacks import with_stack

THREAD_NAME = "pagedllm-engine"


class Mailbox:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None  # the last that was started
        self._letters: SimpleQueue[Any] = SimpleQueue()
        self._claim = threading.Lock()  # held from a thread's start to its end, and never by a caller
        self._process = os.getpid()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def has_mail(self) -> bool:
        return not self._letters.empty()

    @property
    def in_use(self) -> bool:
        return self.has_mail or self._claim.locked()

    def send(self, letter: Any, serve: Callable[[], None]) -> bool:
        """See to it that `serve` runs after this. It returns when it has nothing to do. False if no thread can."""
        if self.forked or sys.is_finalizing():
            return False
        self._letters.put(letter)
        if not self._claim.locked():
            try:
                _thread.start_new_thread(self._start, ([serve],))
            except RuntimeError:  # Python 3.12 starts none for an atexit handler
                return False
        return True

    def take(self, wait: bool) -> list[Any]:
        letters = [self._letters.get()] if wait else []
        while not self._letters.empty():
            letters.append(self._letters.get())
        return letters

    def _start(self, held: list[Callable[[], None]]) -> None:
        """This thread must not keep `serve`, and with it the pool, alive after the one that it starts has ended."""
        if self._claim.acquire(blocking=False):
            self.thread = threading.Thread(target=self._run, args=(held,), name=THREAD_NAME, daemon=True)
            try:
                with_stack(self.thread.start)
            except RuntimeError:
                self._run(held)

    def _run(self, held: list[Callable[[], None]]) -> None:
        serve = held.pop()
        while True:
            try:
                serve()
            finally:
                self._claim.release()
            # A caller who found the claim held has already put its letter.
            if self._letters.empty() or not self._claim.acquire(blocking=False):
                return
            self.thread = threading.current_thread()
