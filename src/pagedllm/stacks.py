"""Starting a thread with a stack of a known size, whatever the process has set with `threading.stack_size`."""

import _thread
import os
import threading
from collections.abc import Callable

_KERNEL_BYTES = 16 << 20  # the CPU's kernels keep their tiles on the stack; only what is touched takes memory
_starting = threading.RLock()  # a finaliser may start a thread too


def with_stack(start: Callable[[], object], size: int = _KERNEL_BYTES) -> None:
    """`start` starts the thread."""
    with _starting:  # the size is a setting of the whole process
        usual = _thread.stack_size(size)
        try:
            start()
        finally:
            _thread.stack_size(usual)


def _renew_lock() -> None:
    """The thread that held it at a fork does not exist in the child."""
    global _starting
    _starting = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
