"""A caller's side of its requests: submit them, wait for news, and cancel what is left on the way out."""

import asyncio
import contextlib
import hashlib
import os
import queue
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

import torch

from pagedllm.engine.engine import Engine
from pagedllm.engine.request import Request, Update


def draw_seed() -> int:
    """A seed from torch's generator, so that `set_seed` reproduces a call."""
    return int(torch.randint(2**62, (), device="cpu"))


def new_salt(engine: Engine) -> bytes:
    """The salt of one call's requests. Where a hook may have state, no other call can use their pages."""
    return os.urandom(16) if engine.model.runs_user_code else b""


def salted(salt: bytes, cache_salt: str | None) -> bytes:
    """With a tenant's own, which nothing that is added later can imitate."""
    return salt if cache_salt is None else hashlib.sha512(salt + cache_salt.encode(errors="surrogatepass")).digest()


class Call:
    """Requests that have been submitted. Iterating yields their news until all have ended."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine = engine
        self.requests = requests
        self._live = len(requests)
        self._inbox: queue.SimpleQueue[Update] = queue.SimpleQueue()
        try:
            _submit(engine, requests, self._inbox.put)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Update]:
        while self._live:
            self._engine.check_caller()
            update = self._inbox.get()
            self._live -= update.ended
            yield update

    def wait(self) -> None:
        """Return when all have ended, or raise the first error."""
        with contextlib.closing(self):
            for update in self:
                if update.request.error is not None:
                    raise update.request.error

    def close(self) -> None:
        """Cancel those that have not ended."""
        # By what the caller has seen, not by how far the engine has got, so that all ranks do the same.
        if self._live:
            self._live = 0
            self._engine.cancel(self.requests)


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


def _submit(engine: Engine, requests: Sequence[Request], listener: Callable[[Update], None]) -> None:
    for request in requests:
        request.listener = listener
    engine.submit(requests)
