"""Work that uses torch, and would stall an event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from pagedllm_kernels.openmp import make_way

Result = TypeVar("Result")


async def off_loop(work: Callable[[], Result]) -> Result:
    def run() -> Result:
        try:
            return work()
        finally:
            make_way()  # the executor's thread lives as long as the loop

    return await asyncio.to_thread(run)
