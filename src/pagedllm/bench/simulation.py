"""What can be measured with the model left out: how full the pages are, and the host's time for a step."""

import random
import statistics
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from pagedllm.engine.allocator import PageAllocator
from pagedllm.engine.page_tables import PageTables
from pagedllm.engine.request import Request
from pagedllm.engine.scheduler import Counters, Scheduler
from pagedllm.options import Options
from pagedllm.runner.batch import pack
from pagedllm.step import StepPlan, StepResult

SHORTEST, LONGEST = 100, 1024
_OPTIONS = Options()


@dataclass(frozen=True)
class Occupancy:
    """The share of the KV slots that requests hold which contain a token, over a whole run."""

    paged: float
    contiguous: float  # each request reserves the longest length
    contiguous_exact: float  # each request knows its final length, and reserves that


def occupancy() -> Occupancy:
    rng = random.Random(0)
    totals = [rng.randint(SHORTEST + 1, LONGEST) for _ in range(256)]
    prompts = [rng.randint(SHORTEST, total - 1) for total in totals]
    scheduler = _scheduler([(prompt, total - prompt) for prompt, total in zip(prompts, totals, strict=True)])
    filled = paged = longest = exact = 0
    for _ in _steps(scheduler):
        filled += sum(request.planned for request in scheduler.running)
        paged += scheduler.tables.allocator.in_use * _OPTIONS.block_size
        longest += len(scheduler.running) * LONGEST
        exact += sum(request.prompt_length + request.max_tokens for request in scheduler.running)
    return Occupancy(filled / paged, filled / longest, filled / exact)


def host_step_seconds(requests: int = 256, context: int = 512) -> float:
    """The median time to schedule, pack and record a step in which all `requests` decode."""
    times = []
    start = time.perf_counter()
    for plan in _steps(_scheduler([(context, 64)] * requests)):
        pack(plan.chunks, _OPTIONS.block_size, torch.device("cpu"))
        if sum(len(chunk.tokens) == 1 for chunk in plan.chunks) == requests:
            times.append(time.perf_counter() - start)
        start = time.perf_counter()
    return statistics.median(times)


def _scheduler(lengths: list[tuple[int, int]]) -> Scheduler:
    tables = PageTables(PageAllocator(2**24), _OPTIONS.block_size, prefix_caching=True)
    scheduler = Scheduler(tables, _OPTIONS.max_num_seqs, 8192, Counters())
    for index, (prompt, answer) in enumerate(lengths):
        scheduler.add(Request(array("i", [index] * prompt), answer))
    return scheduler


def _steps(scheduler: Scheduler) -> Iterator[StepPlan]:
    while scheduler.has_work:
        plan = scheduler.plan()
        yield plan
        scheduler.record(plan, StepResult(dict.fromkeys(range(len(plan.chunks)), 0)))
