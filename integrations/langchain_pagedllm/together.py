"""Calls that each go their own way through LangChain's callbacks and cache, and enter the engine as one batch.

Each call has a seat. It either leaves its request there and waits, or ends without one, as after a cache hit.
When every seat has been heard from, the caller runs the requests, in order.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables.config import ContextThreadPoolExecutor

from langchain_pagedllm.errors import as_langchains
from pagedllm import RequestOutput
from pagedllm.frameworks import Ask, LazyModel, agenerate, generate

_MAX_THREADS = 1024  # a synchronous call waits on a thread, so a larger batch goes in several parts


class Runner(NamedTuple):
    """A model, and whether its batches show their progress."""

    model: LazyModel
    progress: bool

    def generate(self, requests: Sequence[Ask], return_exceptions: bool = False) -> list[Any]:
        return generate(self.model.llm(), requests, self.progress, return_exceptions)

    async def agenerate(self, requests: Sequence[Ask], return_exceptions: bool = False) -> list[Any]:
        return await agenerate(await self.model.allm(), requests, self.progress, return_exceptions)


@dataclass
class _Seat:
    """Its two futures are asyncio's if the batch is asynchronous."""

    model: LazyModel
    request: Any
    answer: Any

    def leave(self) -> None:
        if not self.request.done():
            self.request.set_result(None)


_seat: ContextVar[_Seat | None] = ContextVar("pagedllm_seat", default=None)


def answer(runner: Runner, requests: Sequence[Ask]) -> list[RequestOutput]:
    """Run `requests`, with the rest of the batch if this call is part of one."""
    with as_langchains():
        if seat := _take_seat(runner.model, requests, Future):
            return [_checked(seat.answer.result())]
        return runner.generate(requests)


async def aanswer(runner: Runner, requests: Sequence[Ask]) -> list[RequestOutput]:
    with as_langchains():
        if seat := _take_seat(runner.model, requests, asyncio.Future):
            return [_checked(await seat.answer)]
        return await runner.agenerate(requests)


def run(runner: Runner, calls: Sequence[Callable[[], Any]], return_exceptions: bool) -> list[Any]:
    """The results of `calls`, each of which may call `answer` once."""
    parts = (calls[start : start + _MAX_THREADS] for start in range(0, len(calls), _MAX_THREADS))
    return [result for part in parts for result in _run(runner, part, return_exceptions)]


def _run(runner: Runner, calls: Sequence[Callable[[], Any]], return_exceptions: bool) -> list[Any]:
    def sit(seat: _Seat, call: Callable[[], Any]) -> Any:
        _seat.set(seat)
        try:
            return call()
        finally:
            seat.leave()

    seats = [_Seat(runner.model, Future(), Future()) for _ in calls]
    with ContextThreadPoolExecutor(len(calls)) as threads:
        try:
            futures = [threads.submit(sit, seat, call) for seat, call in zip(seats, calls, strict=True)]
            if waiting := [seat for seat in seats if seat.request.result()]:
                _deliver(waiting, runner.generate([seat.request.result() for seat in waiting], return_exceptions))
        except BaseException as error:
            _deliver(seats, [error] * len(seats))
            if not (return_exceptions and isinstance(error, Exception)):
                with as_langchains():
                    raise
    return [(return_exceptions and future.exception()) or future.result() for future in futures]


async def arun(runner: Runner, calls: Sequence[Callable[[], Awaitable[Any]]], return_exceptions: bool) -> list[Any]:
    async def sit(seat: _Seat, call: Callable[[], Awaitable[Any]]) -> Any:
        _seat.set(seat)
        try:
            return await call()
        finally:
            seat.leave()

    seats = [_Seat(runner.model, asyncio.Future(), asyncio.Future()) for _ in calls]
    tasks = [asyncio.create_task(sit(seat, call)) for seat, call in zip(seats, calls, strict=True)]
    try:
        if waiting := [seat for seat in seats if await seat.request]:
            _deliver(waiting, await runner.agenerate([seat.request.result() for seat in waiting], return_exceptions))
    except Exception as error:
        _deliver(seats, [error] * len(seats))
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return results if return_exceptions else [_checked(result) for result in results]


def _take_seat(model: LazyModel, requests: Sequence[Ask], kind: type) -> _Seat | None:
    seat = _seat.get()
    # A callback may itself call a model, and it inherits the context.
    if seat is None or seat.model is not model or seat.request.done():
        return None
    if not isinstance(seat.answer, kind) or len(requests) != 1:
        return None
    seat.request.set_result(requests[0])
    return seat


def _deliver(seats: Sequence[_Seat], results: Sequence[Any]) -> None:
    for seat, result in zip(seats, results, strict=True):
        if not seat.answer.done():
            seat.answer.set_result(result)


def _checked(result: Any) -> Any:
    if isinstance(result, BaseException):
        raise result
    return result
