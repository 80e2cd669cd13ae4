"""Timing work that a device may still be doing when Python returns."""

import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


class Timed(NamedTuple, Generic[Result]):
    seconds: float
    result: Result


def timed(work: Callable[[], Result]) -> Timed[Result]:
    _drain()
    start = time.perf_counter()
    result = work()
    _drain()
    return Timed(time.perf_counter() - start, result)


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
