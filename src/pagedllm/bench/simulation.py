"""What can be measured with the model left out: how full the pages are, and the host's time for a step."""

import random
import statistics
import time
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.request import Request
from pagedllm.engine.requests.spec import Spec
from pagedllm.engine.scheduling.scheduler import Scheduler
from pagedllm.options import Options
from pagedllm.paging import Paging
from pagedllm.runner.batch import pack
from pagedllm.runner.seats import Seats
from pagedllm.runner.sharing import GroupFinder
from pagedllm.step import StepPlan, StepResult

SHORTEST, LONGEST = 100, 1024
_OPTIONS = Options()


@dataclass(frozen=True)
class Occupancy:
    """The share of the KV slots that requests hold which contain a token, over a whole run."""

    paged: float
    contiguous: float  # each request reserves the longest length
    contiguous_exact: float  # each request knows its final length, and reserves that


class HostCost(NamedTuple):
    prepare: float  # seconds to schedule a step and pack it
    record: float


def occupancy() -> Occupancy:
    rng = random.Random(0)
    totals = [rng.randint(SHORTEST + 1, LONGEST) for _ in range(256)]
    prompts = [rng.randint(SHORTEST, total - 1) for total in totals]
    scheduler = _scheduler([(prompt, total - prompt) for prompt, total in zip(prompts, totals, strict=True)], 256, 8192)
    filled = paged = longest = exact = 0
    while (plan := scheduler.plan({})) is not None:
        filled += sum(request.planned for request in scheduler.running)
        paged += scheduler.tables.allocator.in_use * _OPTIONS.block_size
        longest += len(scheduler.running) * LONGEST
        exact += sum(request.prompt_length + request.spec.max_tokens for request in scheduler.running)
        scheduler.record(_result(plan))
    return Occupancy(filled / paged, filled / longest, filled / exact)


def host_step_seconds(requests: int = 256, context: int = 512, queued: int = 0) -> HostCost:
    """The means over steps in which all `requests` decode, some of them at the end of a page."""
    scheduler = _scheduler([(context + index % 16, 96) for index in range(requests)] + [(1, 1)] * queued, requests)
    seats, finder, paging = Seats(torch.device("cpu")), GroupFinder(_OPTIONS.block_size), Paging()
    times: list[tuple[float, float]] = []
    while len(times) < 64:
        start = time.perf_counter()
        plan = scheduler.plan({})
        assert plan is not None
        seats.apply(plan.changes)
        packed = pack(plan.decodes, plan.chunks, seats, _OPTIONS.block_size, paging, finder)
        packed.buffer(packed.shape)
        prepared = time.perf_counter()
        scheduler.record(_result(plan))
        if len(plan.decodes.seats) == requests and not plan.changes.seatings:
            times.append((prepared - start, time.perf_counter() - prepared))
    return HostCost(*map(statistics.fmean, zip(*times[16:], strict=True)))


def _scheduler(lengths: list[tuple[int, int]], seats: int, step_tokens: int = 2**24) -> Scheduler:
    tables = PageTables(Capacity(2**24, _OPTIONS.block_size, step_tokens), prefix_caching=True)
    scheduler = Scheduler(tables, seats, step_tokens, Counters())
    for index, (prompt, answer) in enumerate(lengths):
        scheduler.add(Request(array("i", [index]) * prompt, Spec(answer)))
    return scheduler


def _result(plan: StepPlan) -> StepResult:
    return StepResult([0] * len(plan.decodes.seats), tokens={index: [0] for index in range(len(plan.chunks))})
