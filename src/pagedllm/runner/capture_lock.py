"""Keeping the recording of a graph apart from other threads' work that it would break."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_callers = 0
_turn = threading.RLock()  # a finaliser may close an LLM on the thread that records


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()  # the thread that held it is not in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def no_recording() -> Iterator[None]:
    """For code that samples on the GPU, or waits for all of it: both fail while any thread records."""
    global _callers
    with _turn:
        _callers += 1
    try:
        yield
    finally:
        with _turn:
            _callers -= 1


@contextmanager
def recording() -> Iterator[bool]:
    """Keeps callers from entering `no_recording`. Yields whether any is already inside."""
    with _turn:
        yield _callers > 0
