"""Running native code that recurses deeply, whatever stack the caller's thread has."""

import _thread
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from pagedllm.stacks import with_stack

Result = TypeVar("Result")

STACK_BYTES = 255 << 20  # the most that Windows allows; only what is touched takes memory


def on_deep_stack(work: Callable[[], Result]) -> Result:
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    # Not `Thread.start`, inside which Ctrl-C can leave a lock held.
    with_stack(lambda: _thread.start_new_thread(run, ()), STACK_BYTES)
    result, error = outcome.get()
    if error is not None:
        raise error
    return result
