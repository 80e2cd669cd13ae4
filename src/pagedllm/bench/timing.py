"""Timing work that a device may still be doing when Python returns."""

import gc
import time
from collections.abc import Callable, Sequence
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


def tidy() -> None:
    """Free what the last run left, so that the next does not pay for it."""
    gc.collect()
    torch.cuda.empty_cache()


def best_in_turns(works: Sequence[Callable[[], Timed[Result]]], repeats: int) -> list[Timed[Result]]:
    """The fastest run of each. They take turns, since a machine's speed drifts."""
    runs: list[list[Timed[Result]]] = [[] for _ in works]
    for _ in range(repeats):
        for work, found in zip(works, runs, strict=True):
            tidy()
            found.append(work())
    return [min(found, key=lambda run: run.seconds) for found in runs]


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
