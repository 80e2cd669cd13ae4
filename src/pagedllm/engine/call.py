"""A caller's side of its requests: submit them, wait for news, and cancel what is left on the way out."""

import asyncio
import contextlib
import hashlib
import os
import queue
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

import torch

from pagedllm.engine.engine import Engine
from pagedllm.engine.requests.request import Request, Update
from pagedllm.interrupts import then_surely


def draw_seed() -> int:
    """A seed from torch's generator, so that `set_seed` reproduces a call."""
    return int(torch.randint(2**62, (), device="cpu"))


def new_salt(engine: Engine) -> bytes:
    """The salt of one call's requests."""
    return b"" if engine.shares_pages else os.urandom(16)


def salted(salt: bytes, cache_salt: str | None) -> bytes:
    """With a tenant's own, which nothing that is added later can imitate."""
    return salt if cache_salt is None else hashlib.sha512(salt + cache_salt.encode(errors="surrogatepass")).digest()


class Call:
    """Iterating submits the requests if need be, and yields their news until all have ended."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine = engine
        self.requests = requests
        self._submitted = False
        self._live = 0
        self._inbox: queue.SimpleQueue[Update] = queue.SimpleQueue()

    def submit(self, blocking: bool = False) -> None:
        if not self._submitted:
            self._submitted, self._live = True, len(self.requests)
            _submit(self._engine, self.requests, self._inbox.put, blocking)

    def __iter__(self) -> Iterator[Update]:
        self.submit()
        while self._live:
            self._engine.check_caller()
            update = self._inbox.get()
            self._live -= update.ended
            yield update

    def wait(self, note: Callable[[Update], bool | None] | None = None, blocking: bool = True) -> None:
        """Return when all have ended, or when `note` says so of some news. Without it, the first error is raised."""

        def listen() -> None:
            self.submit(blocking)
            for update in self:
                if note is None and update.request.error is not None:
                    raise update.request.error
                if note is not None and note(update):
                    return

        then_surely(listen, self.close)

    def close(self) -> None:
        """Cancel those that have not ended."""
        # By what the caller has seen, not by how far the engine has got, so that all ranks do the same.
        if self._live:
            self._engine.cancel(self.requests)
            self._live = 0


async def async_updates(engine: Engine, requests: Sequence[Request]) -> AsyncGenerator[Update]:
    """Submit `requests`, and yield their news until all have ended. Close it to cancel them."""
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Update] = asyncio.Queue()

    def listen(update: Update) -> None:
        # A loop that was closed under its task must not fail the step for everyone else.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(inbox.put_nowait, update)

    live = len(requests)
    try:
        _submit(engine, requests, listen)
        while live:
            update = await inbox.get()
            live -= update.ended
            yield update
    finally:
        if live:
            engine.cancel(requests)


def _submit(
    engine: Engine, requests: Sequence[Request], listener: Callable[[Update], None], blocking: bool = False
) -> None:
    for request in requests:
        request.listener = listener
    engine.submit(requests, blocking)
