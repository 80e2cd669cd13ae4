"""Doing a caller's work on another thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from pagedllm.models.watching.changes import autocast_dtype

Result = TypeVar("Result")


def as_caller(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """`work` with this thread's autocast, wherever it runs."""
    dtype = autocast_dtype(device)

    def run() -> Result:
        with nullcontext() if dtype is None else torch.autocast(device.type, dtype):
            return work()

    return run


@contextmanager
def side_loop(device: torch.device) -> Iterator[Callable[[Coroutine[Any, Any, Any]], Any]]:
    """A function that waits for a coroutine. What is unfinished on leaving is cancelled.

    The loop has a thread of its own, since the caller's may already run one, as a notebook's does.
    """
    started: Future[asyncio.AbstractEventLoop] = Future()
    left = asyncio.Event()

    async def wait() -> None:
        started.set_result(asyncio.get_running_loop())
        await left.wait()

    # A daemon, so that a stream which is never closed does not keep the process alive.
    threading.Thread(target=as_caller(device, lambda: asyncio.run(wait())), name="pagedllm-call", daemon=True).start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, started.result()).result()
    finally:
        started.result().call_soon_threadsafe(left.set)
