"""Running native code that recurses deeply, whatever stack the caller's thread has."""

import _thread
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

STACK_BYTES = 255 << 20  # the most that Windows allows; only what is touched takes memory
_starting = _thread.allocate_lock()


def on_deep_stack(work: Callable[[], Result]) -> Result:
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    with _starting:  # the size is a setting of the whole process
        usual = _thread.stack_size(STACK_BYTES)
        try:
            _thread.start_new_thread(run, ())  # Ctrl-C inside `Thread.start` can leave a lock held
        finally:
            _thread.stack_size(usual)
    result, error = outcome.get()
    if error is not None:
        raise error
    return result
