"""Running a framework's requests on an `LLM`, with what that lacks: timeouts, retries and stock's beams.

A batch without those is one call of `LLM`. Otherwise each request is a task of its own.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tqdm.auto import tqdm

from pagedllm.checks import is_number, require, require_integer
from pagedllm.errors import EngineError, PagedLLMError
from pagedllm.frameworks import beams
from pagedllm.frameworks.beams import BeamParams
from pagedllm.frameworks.threads import as_caller, side_loop
from pagedllm.insides import loaded_model
from pagedllm.llm import LLM
from pagedllm.lora_request import LoRARequest
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams

Result = TypeVar("Result")

_MOST_SEARCHES = 32  # at once, since each runs stock's loop on a thread
_PROGRESS_AFTER_SECONDS = 1.0


class CallTimeoutError(PagedLLMError, TimeoutError):
    """A request took longer than its `timeout`, and was cancelled."""


@dataclass(frozen=True)
class Patience:
    timeout: float | None = None  # seconds for an attempt; in a stream, for each delta
    max_retries: int | None = None  # further attempts after a timeout or an `EngineError`

    def __post_init__(self) -> None:
        is_time = self.timeout is None or (is_number(self.timeout) and self.timeout > 0)
        require(is_time, "timeout", "a number of seconds above 0", self.timeout)
        require_integer("max_retries", self.max_retries, 0, optional=True)


@dataclass(frozen=True)
class Ask:
    """One prompt of a framework's call, with its settings."""

    prompt: Any
    params: SamplingParams
    lora: LoRARequest | None
    patience: Patience

    def __post_init__(self) -> None:
        if isinstance(self.params, BeamParams) and self.lora is not None:
            beams.refuse("lora_request")

    @property
    def is_plain(self) -> bool:
        return not (self.patience.timeout or self.patience.max_retries or isinstance(self.params, BeamParams))


def generate(llm: LLM, requests: Sequence[Ask], progress: bool = False, return_exceptions: bool = False) -> list[Any]:
    if all(request.is_plain for request in requests):
        return llm.generate(**_columns(requests), use_tqdm=progress, return_exceptions=return_exceptions)
    with side_loop(loaded_model(llm).device) as run:
        return run(agenerate(llm, requests, progress, return_exceptions))


async def agenerate(
    llm: LLM, requests: Sequence[Ask], progress: bool = False, return_exceptions: bool = False
) -> list[Any]:
    if all(request.is_plain for request in requests):
        return await llm.agenerate(**_columns(requests), use_tqdm=progress, return_exceptions=return_exceptions)

    async def answer(index: int, request: Ask) -> RequestOutput:
        try:
            return await _retried(request.patience, partial(_attempt, llm, request, searches))
        except PagedLLMError as error:
            error.args = (str(error).replace("prompt 0", f"prompt {index}"),)  # it ran in a batch of its own
            raise
        finally:
            bar.update()

    # Sampled beams draw from torch's generator, so they go in turn, or a seed would not reproduce them.
    searches = ThreadPoolExecutor(1 if any(request.params.temperature for request in requests) else _MOST_SEARCHES)
    shown = progress and len(requests) > 1
    with tqdm(total=len(requests), desc="Generating", delay=_PROGRESS_AFTER_SECONDS, disable=not shown) as bar:
        tasks = [asyncio.create_task(answer(*each)) for each in enumerate(requests)]
        try:
            return await asyncio.gather(*tasks, return_exceptions=return_exceptions)
        finally:
            for task in tasks:
                task.cancel()
            searches.shutdown(wait=False, cancel_futures=True)


def stream(llm: LLM, request: Ask) -> Generator[RequestOutput]:
    if request.is_plain:
        return llm.stream(request.prompt, request.params, lora_request=request.lora)

    def deltas() -> Generator[RequestOutput]:
        source = astream(llm, request)
        with side_loop(loaded_model(llm).device) as run:  # which closes the source as it ends
            while (delta := run(_next(source))) is not None:
                yield delta

    return deltas()


async def astream(llm: LLM, request: Ask) -> AsyncGenerator[RequestOutput]:
    """The best beam is known only at the end, so it comes as one delta. Nothing is tried again once text is out."""
    if isinstance(request.params, BeamParams):
        yield (await agenerate(llm, [request]))[0]
        return

    async def start() -> tuple[AsyncGenerator[RequestOutput], RequestOutput | None]:
        deltas = llm.astream(request.prompt, request.params, lora_request=request.lora)
        return deltas, await _next(deltas)

    deltas, delta = await _retried(request.patience, start)
    async with aclosing(deltas):
        while delta is not None:
            yield delta
            delta = await _within(request.patience.timeout, _next(deltas))


async def _attempt(llm: LLM, request: Ask, searches: Executor) -> RequestOutput:
    if not isinstance(request.params, BeamParams):
        return (await llm.agenerate(**_columns([request]), use_tqdm=False))[0]
    cancelled = threading.Event()
    work = as_caller(loaded_model(llm).device, partial(beams.search, llm, request.prompt, request.params, cancelled))
    try:
        return await asyncio.wrap_future(searches.submit(work))
    finally:
        cancelled.set()


async def _retried(patience: Patience, attempt: Callable[[], Awaitable[Result]]) -> Result:
    for _ in range(patience.max_retries or 0):
        try:
            return await _within(patience.timeout, attempt())
        except (CallTimeoutError, EngineError):
            continue  # any other error would only come again
    return await _within(patience.timeout, attempt())


async def _within(seconds: float | None, work: Awaitable[Result]) -> Result:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
    raise CallTimeoutError(f"There was no answer within the timeout of {seconds:g} s. Raise it, or ask for less.")


async def _next(deltas: AsyncGenerator[RequestOutput]) -> RequestOutput | None:
    return await anext(deltas, None)


def _columns(requests: Sequence[Ask]) -> dict[str, Any]:
    return {
        "prompts": [request.prompt for request in requests],
        "sampling_params": [request.params for request in requests],
        "lora_request": [request.lora for request in requests],
    }
