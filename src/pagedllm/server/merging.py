"""Several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

Item = TypeVar("Item")

_STARTING = 2  # streams at once. Each takes a thread to start, and all clients share a few.
_IN_A_ROW = 16


async def merged(streams: Sequence[AsyncGenerator[Item]]) -> AsyncGenerator[tuple[int, Item]]:
    """Each item with its stream's place. None is given until every stream has one, so an early error comes first."""
    count = 0
    async with aclosing(_alone(*streams) if len(streams) == 1 else _together(streams)) as items:
        async for item in items:
            yield item
            if (count := count + 1) % _IN_A_ROW == 0:
                await asyncio.sleep(0)  # a backlog must not keep the loop from the other clients


async def _alone(stream: AsyncGenerator[Item]) -> AsyncGenerator[tuple[int, Item]]:
    """Most requests have one prompt, and a task and a queue would add a fifth to the cost of each token."""
    async with aclosing(stream):
        async for item in stream:
            yield 0, item


async def _together(streams: Sequence[AsyncGenerator[Item]]) -> AsyncGenerator[tuple[int, Item]]:
    inbox: asyncio.Queue[tuple[int, Item] | Exception | None] = asyncio.Queue()
    turns = asyncio.Semaphore(_STARTING)

    async def follow(place: int, stream: AsyncGenerator[Item]) -> None:
        try:
            async with aclosing(stream):
                async with turns:
                    inbox.put_nowait((place, await anext(stream)))
                async for item in stream:
                    inbox.put_nowait((place, item))
        except Exception as error:
            inbox.put_nowait(error)
        else:
            inbox.put_nowait(None)

    tasks = [asyncio.create_task(follow(*each)) for each in enumerate(streams)]
    silent, live = set(range(len(streams))), len(streams)
    held: list[tuple[int, Item]] = []
    try:
        while live:
            if isinstance(news := await inbox.get(), Exception):
                raise news
            if news is None:
                live -= 1
                continue
            silent.discard(news[0])
            held.append(news)
            if not silent:
                for each in held:
                    yield each
                held.clear()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
