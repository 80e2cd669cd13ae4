"""Sending to a client that may have left, or that does not read."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.types import Message, Send

from pagedllm.server import limits

_LOOKS = 10  # within the limit. A timer for each message would be a seventh of the cost of streaming a token.


@asynccontextmanager
async def patiently(send: Send) -> AsyncIterator[Send]:
    """Gives a `send` for the block. If that stays blocked, the block ends, or it would hold its place for ever."""
    loop = asyncio.get_running_loop()
    began: float | None = None
    timer: asyncio.Handle

    async def send_if_there(message: Message) -> None:
        nonlocal began
        if limit.expired():
            return
        began = time.monotonic()
        try:
            await send(message)
        except OSError:  # some servers raise it once the client has left, which `receive` tells too
            pass
        finally:
            began = None

    def look() -> None:
        nonlocal timer
        if began is not None and time.monotonic() - began >= limits.READING_SECONDS:
            limit.reschedule(loop.time())
        else:
            timer = loop.call_later(limits.READING_SECONDS / _LOOKS, look)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            timer = loop.call_soon(look)
            try:
                yield send_if_there
            finally:
                timer.cancel()
