"""One request for a completion, from its first byte to its last, or until its client leaves."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pagedllm.errors import EngineError
from pagedllm.server import limits
from pagedllm.server.errors import ApiError, closed_error, for_client
from pagedllm.server.limits import Room, Share
from pagedllm.server.sending import patiently
from pagedllm.server.service import Reader, Service
from pagedllm.server.wire import error_response, event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange(Response):
    """A response that does the work as it is sent, since only then can it watch the connection."""

    def __init__(self, service: Service, room: Room, reader: Reader) -> None:
        super().__init__()
        self._service, self._room, self._reader = service, room, reader
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with patiently(send) as send_if_there:
            await self._respond(scope, receive, send_if_there)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._room.share() as share:
                body = await self._body(Request(scope, receive), share)
                last = await _unless_left(receive, asyncio.create_task(self._answer(body, share, send)))
            # Only now, so that the client's next request finds this one's place free.
            await send({"type": "http.response.body", "body": last})
        except ClientDisconnect:
            if not self._has_begun:  # for a middleware that waits for a response
                await self._fail(ApiError(499, "The client has left."), scope, receive, send)
        except asyncio.CancelledError:
            # It must not wait for a client that does not read.
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await self._fail(ApiError(503, "The server is shutting down."), scope, receive, send)
            raise
        except Exception as cause:
            closed = isinstance(cause, EngineError) and not self._service.is_open
            await self._fail(
                closed_error() if closed else for_client(cause, self._service.private), scope, receive, send
            )

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._has_begun:
            await send({"type": "http.response.body", "body": event(error.body())})
        else:
            await error_response(error)(scope, receive, send)

    async def _body(self, request: Request, share: Share) -> bytes:
        if (length := request.headers.get("content-length", "")).isdecimal():
            self._room.check_body(int(length))
        pieces = []
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for piece in request.stream():
                    self._room.add_bytes(share, len(piece))
                    pieces.append(piece)
        except TimeoutError:
            raise ApiError(408, f"A request's body must arrive within {limits.BODY_SECONDS:g} seconds.") from None
        return b"".join(pieces)

    async def _answer(self, body: bytes, share: Share, send: Send) -> bytes:
        """Sends all but the response's last piece, which it returns."""
        asked = await asyncio.to_thread(self._service.read, self._reader, body)
        self._room.set_answers(share, len(asked.order.prompts) * asked.order.params.n)
        if asked.streams:
            await self._stream(self._service.events(asked), send)
            return b"data: [DONE]\n\n"
        whole = await self._service.whole(asked)
        await self._begin([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(whole))], send)
        return whole

    async def _stream(self, events: AsyncGenerator[bytes], send: Send) -> None:
        """The status waits for the first event, so that a request which `LLM` refuses gets an HTTP error."""
        async with aclosing(events):
            async for each in events:
                if not self._has_begun:
                    await self._begin(_STREAM_HEADERS, send)
                if each:
                    await send({"type": "http.response.body", "body": each, "more_body": True})

    async def _begin(self, headers: list[tuple[bytes, bytes]], send: Send) -> None:
        self._has_begun = True
        await send({"type": "http.response.start", "status": 200, "headers": list(headers)})


async def _unless_left(receive: Receive, work: asyncio.Task[bytes]) -> bytes:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = (work, asyncio.create_task(watch()))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if work.cancelled():
        raise ClientDisconnect
    return work.result()
