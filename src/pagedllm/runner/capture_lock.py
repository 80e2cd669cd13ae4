"""Keeping the recording of a graph apart from other threads' work that it would break."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_callers: set[int] = set()  # the threads that are in the way
_turn = threading.RLock()  # a finaliser may close an LLM on the thread that records


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()  # the thread that held it is not in the child
    _callers.intersection_update({threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def no_recording() -> AbstractContextManager[None]:
    """For code that samples on the GPU, or waits for all of it: both fail while any thread records."""
    return _in_the_way(True)


def only_waiting() -> AbstractContextManager[None]:
    """Suspends this thread's `no_recording`."""
    return _in_the_way(False)


@contextmanager
def recording() -> Iterator[bool]:
    """Keeps callers from entering `no_recording`. Yields whether any other thread is already inside."""
    with _turn:
        yield bool(_callers - {threading.get_ident()})


@contextmanager
def _in_the_way(now: bool) -> Iterator[None]:
    before = threading.get_ident() in _callers
    try:
        _note(now)
        yield
    finally:
        _note(before)


def _note(in_the_way: bool) -> None:
    if in_the_way:
        with _turn:
            _callers.add(threading.get_ident())
    else:
        _callers.discard(threading.get_ident())
