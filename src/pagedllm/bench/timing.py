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


def in_turns(works: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """The results of each. They take turns, and every other round goes backwards, since a machine's speed drifts."""
    results: list[list[Result]] = [[] for _ in works]
    for index in range(rounds):
        for work, found in list(zip(works, results, strict=True))[:: -1 if index % 2 else 1]:
            tidy()
            found.append(work())
    return results


def best_in_turns(works: Sequence[Callable[[], Timed[Result]]], repeats: int) -> list[Timed[Result]]:
    return [min(found, key=lambda run: run.seconds) for found in in_turns(works, repeats)]


def _drain() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
