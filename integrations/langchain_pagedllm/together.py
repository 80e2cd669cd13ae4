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

from pagedllm import LoRARequest, RequestOutput, SamplingParams
from pagedllm.adapter import LazyModel

_MAX_THREADS = 1024  # a synchronous call waits on a thread, so a larger batch goes in several parts


class Request(NamedTuple):
    prompt: Any
    params: SamplingParams
    lora: LoRARequest | None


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


def answer(model: LazyModel, requests: Sequence[Request]) -> list[RequestOutput]:
    """Run `requests`, with the rest of the batch if this call is part of one."""
    if seat := _take_seat(model, requests, Future):
        return [_checked(seat.answer.result())]
    return model.llm().generate(**_columns(requests), use_tqdm=False)


async def aanswer(model: LazyModel, requests: Sequence[Request]) -> list[RequestOutput]:
    if seat := _take_seat(model, requests, asyncio.Future):
        return [_checked(await seat.answer)]
    return await (await model.allm()).agenerate(**_columns(requests), use_tqdm=False)


def run(model: LazyModel, calls: Sequence[Callable[[], Any]], return_exceptions: bool) -> list[Any]:
    """The results of `calls`, each of which may call `answer` once."""
    parts = (calls[start : start + _MAX_THREADS] for start in range(0, len(calls), _MAX_THREADS))
    return [result for part in parts for result in _run(model, part, return_exceptions)]


def _run(model: LazyModel, calls: Sequence[Callable[[], Any]], return_exceptions: bool) -> list[Any]:
    def sit(seat: _Seat, call: Callable[[], Any]) -> Any:
        _seat.set(seat)
        try:
            return call()
        finally:
            seat.leave()

    seats = [_Seat(model, Future(), Future()) for _ in calls]
    with ContextThreadPoolExecutor(len(calls)) as threads:
        try:
            futures = [threads.submit(sit, seat, call) for seat, call in zip(seats, calls, strict=True)]
            if waiting := [seat for seat in seats if seat.request.result()]:
                columns = _columns([seat.request.result() for seat in waiting])
                _deliver(waiting, model.llm().generate(**columns, use_tqdm=False, return_exceptions=return_exceptions))
        except BaseException as error:
            _deliver(seats, [error] * len(seats))
            if not (return_exceptions and isinstance(error, Exception)):
                raise
    return [(return_exceptions and future.exception()) or future.result() for future in futures]


async def arun(model: LazyModel, calls: Sequence[Callable[[], Awaitable[Any]]], return_exceptions: bool) -> list[Any]:
    async def sit(seat: _Seat, call: Callable[[], Awaitable[Any]]) -> Any:
        _seat.set(seat)
        try:
            return await call()
        finally:
            seat.leave()

    seats = [_Seat(model, asyncio.Future(), asyncio.Future()) for _ in calls]
    tasks = [asyncio.create_task(sit(seat, call)) for seat, call in zip(seats, calls, strict=True)]
    try:
        if waiting := [seat for seat in seats if await seat.request]:
            columns = _columns([seat.request.result() for seat in waiting])
            llm = await model.allm()
            _deliver(waiting, await llm.agenerate(**columns, use_tqdm=False, return_exceptions=return_exceptions))
    except Exception as error:
        _deliver(seats, [error] * len(seats))
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return results if return_exceptions else [_checked(result) for result in results]


def _take_seat(model: LazyModel, requests: Sequence[Request], kind: type) -> _Seat | None:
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


def _columns(requests: Sequence[Request]) -> dict[str, Any]:
    return {
        "prompts": [request.prompt for request in requests],
        "sampling_params": [request.params for request in requests],
        "lora_request": [request.lora for request in requests],
    }
