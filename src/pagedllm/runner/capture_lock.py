"""Keeping the recording of a graph apart from other threads' work that it would break."""

import os
import threading
from collections.abc import Callable

from pagedllm.interrupts import Result, holding, then_surely

_callers: set[int] = set()  # the threads that are in the way
_turn = threading.RLock()  # a finaliser may close an LLM on the thread that records


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()  # the thread that held it is not in the child
    _callers.intersection_update({threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def without_recording(work: Callable[[], Result]) -> Result:
    """For work that samples on the GPU, or waits for all of it: both fail while any thread records."""
    return _in_the_way(True, work)


def only_waiting(work: Callable[[], Result]) -> Result:
    """Suspends this thread's `without_recording`."""
    return _in_the_way(False, work)


def recording(work: Callable[[bool], None]) -> None:
    """Keeps callers from entering `without_recording`. `work` is told whether any other thread is already inside."""
    holding(_turn, lambda: work(bool(_callers - {threading.get_ident()})))


def _in_the_way(now: bool, work: Callable[[], Result]) -> Result:
    before = threading.get_ident() in _callers

    def noted() -> Result:
        _note(now)
        return work()

    return then_surely(noted, lambda: _note(before))


def _note(in_the_way: bool) -> None:
    if in_the_way:
        holding(_turn, lambda: _callers.add(threading.get_ident()))
    else:
        _callers.discard(threading.get_ident())
