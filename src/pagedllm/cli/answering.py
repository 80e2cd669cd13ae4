"""Keeping the engine full from a supply of any length, and taking each answer as it ends."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from itertools import islice
from typing import TypeVar

from pagedllm.options import Options

Item = TypeVar("Item")
Result = TypeVar("Result")

IN_FLIGHT = 2 * Options.max_num_seqs
_TICK_SECONDS = 0.5


async def as_they_end(
    items: Iterator[Item], answer: Callable[[Item], Awaitable[Result]], most: int = IN_FLIGHT
) -> AsyncGenerator[list[Result]]:
    """Yield the results that have just ended; or none at intervals, so that progress can be shown."""
    live: set[asyncio.Future[Result]] = set()
    try:
        while True:
            # Many at a time, since calls that start together share one inspection of the model.
            if len(live) <= most * 3 // 4:
                live.update(asyncio.ensure_future(answer(item)) for item in islice(items, most - len(live)))
            if not live:
                return
            ended, live = await asyncio.wait(live, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            yield [task.result() for task in ended]
    finally:
        for task in live:
            task.cancel()
        await asyncio.gather(*live, return_exceptions=True)
