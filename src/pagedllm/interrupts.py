"""Clearing up on a caller's thread, where Ctrl-C can land on any bytecode: inside `finally` or `__exit__` too."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def then_surely(work: Callable[[], Result], undo: Callable[[], object]) -> Result:
    """`undo` runs twice, so that one interrupt cannot keep it from running to its end."""
    try:
        try:
            return work()
        finally:
            undo()
    finally:
        undo()


def holding(lock: Any, work: Callable[[], Result]) -> Result:
    """For an `RLock`, which knows whether this thread has it."""
    if lock._is_owned():
        return work()

    def locked() -> Result:
        lock.acquire()
        return work()

    return then_surely(locked, lambda: lock._is_owned() and lock.release())
