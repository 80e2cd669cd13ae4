"""Running an app on uvicorn."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

_BACKLOG = 2048
_GRACE_SECONDS = 5  # for the answers in progress, once the server is told to stop
# Longer than clients keep an idle connection, or they would now and then send a request into one that is closing.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token is a small write
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def new_server(app: ASGIApp, quiet: bool) -> uvicorn.Server:
    async def calmly(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):  # uvicorn would log a traceback for each answer that it cuts off
            await app(scope, receive, send)

    logs: dict[str, Any] = {"log_config": None} if quiet else {}
    config = uvicorn.Config(
        calmly,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **logs,
    )
    return uvicorn.Server(config)


@contextmanager
def background(app: ASGIApp, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serve `app` on a thread for the length of a `with` block, and give the base URL for OpenAI's clients.

    A `port` of 0 takes any that is free.
    """
    with listen(host, port) as listener:
        url, server = base_url(listener), new_server(app, quiet=True)
        thread = threading.Thread(target=server.run, args=([listener],), name="pagedllm-server", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
