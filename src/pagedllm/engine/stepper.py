"""The step: plan, run, record, and tell the callers."""

import contextlib
import time
import traceback
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pagedllm.engine.counters import Counters
from pagedllm.engine.notices import PreemptionWatch
from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.pages.host_tier import HostTier
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.request import Request
from pagedllm.engine.scheduling.scheduler import Scheduler
from pagedllm.engine.shortage import Shortage
from pagedllm.engine.speculation.proposer import Proposer
from pagedllm.errors import EngineError
from pagedllm.options import Options
from pagedllm.outputs import Stats
from pagedllm.runner.host import Host, Steps
from pagedllm.runner.pool import is_out_of_memory
from pagedllm.runner.runner import Pending
from pagedllm.step import Decodes, StepPlan, StepResult


class Stepper:
    """Takes each request to exactly one end. One thread at a time may change it, and any may read it."""

    def __init__(
        self,
        host: Host,
        runner: Steps,
        options: Options,
        capacity: Capacity,
        proposer: Proposer | None,
        counters: Counters,
        pool_setting: str,
        preallocate: bool,
    ) -> None:
        self._host = host
        self._options = options
        self._proposer = proposer
        self._counters = counters
        self._shortage = Shortage(capacity, counters, pool_setting)
        self._preemption = PreemptionWatch(counters, pool_setting)
        self._live: set[Request] = set()  # their listeners have yet to hear of their end
        self._in_flight: deque[tuple[StepPlan, Pending]] = deque()
        self._plan_at_work: StepPlan | None = None  # the one to blame if memory runs out
        self.failed = False
        has_tier = options.cpu_offload_kv_bytes and options.enable_prefix_caching
        self._host_rows, self._host_row_bytes = runner.open_host_tier() if has_tier else (0, 0)
        self.scheduler = self._new_scheduler(capacity.pages if preallocate else 0)
        self.runner = runner

    def step(self) -> None:
        began, drawn = time.perf_counter(), self._counters.generated_tokens
        if (result := self._run_or_shrink()) is not None:
            news = self.scheduler.record(result)
            self._run_exports()
            self._announce(news)
        for request in self.scheduler.take_oversized():
            self.cancel([request], self._shortage.refusal(request))
        if self._shortage.regrow():
            self._restart()
        self._preemption.check()
        self._counters.work.add(time.perf_counter() - began, self._counters.generated_tokens - drawn)

    def add(self, requests: Sequence[Request], call: int) -> None:
        self._live.update(requests)
        seeds = self._host.seeds([r.spec.seed for r in requests], lambda: [r.identity() for r in requests])
        for request, seed in zip(requests, seeds, strict=True):
            request.call = call
            if seed != request.spec.seed:
                request.spec = replace(request.spec, seed=seed)
            self.scheduler.add(request)

    def cancel(self, requests: Sequence[Request], error: BaseException | None) -> None:
        for request in requests:
            if not request.ended:
                self.scheduler.cancel(request)
                self._live.discard(request)
                if error is not None:
                    request.fail(error)
                    request.notify()

    def release(self, requests: Sequence[Request], export: bool) -> None:
        """For parked requests."""
        for request in requests:
            if export:
                self.scheduler.export(request)
            self.scheduler.cancel(request)
        self._run_exports()

    def forget_prefixes(self) -> None:
        """Running requests keep their pages, but offer none to the cache."""
        self.scheduler.tables.allocator.forget()
        for request in self.scheduler.running:
            request.keeps = 0

    def fail_all(self, message: str, cause: BaseException | None = None) -> None:
        live, parked, self._live = self._live, self.scheduler.parked, set()
        self.free()
        for request in (*parked, *live):  # the caller of a parked one finds the error at its next step
            error = EngineError(message)
            error.__cause__ = cause
            request.fail(error)
        for request in live:
            request.notify()

    def free(self) -> None:
        """It never raises. After a CUDA fault every use of the device does, and the callers must still be told."""
        self._empty_pool()
        with contextlib.suppress(Exception):
            self.scheduler = self._new_scheduler(0)

    def stats(self) -> Stats:
        scheduler, proposer = self.scheduler, self._proposer  # the engine's thread may replace either
        allocator = scheduler.tables.allocator
        host_pages = len(allocator.tier or ())
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_total=allocator.total,
            pages_in_use=allocator.in_use,
            pages_cached=len(allocator.cache.idle),
            kv_bytes=self.runner.kv_bytes + (0 if proposer is None else proposer.kv_bytes),
            host_pages=host_pages,
            host_kv_bytes=host_pages * self._host_row_bytes,
            **self._counters.for_stats(),
        )

    def _plan(self) -> StepPlan | None:
        scheduler, proposer = self.scheduler, self._proposer
        if not self._in_flight:
            return scheduler.plan({} if proposer is None else proposer.propose(scheduler.running))
        if scheduler.can_plan_ahead and not (proposer is not None and proposer.would_propose(scheduler.running)):
            return scheduler.plan({})
        return None

    def _run(self) -> StepResult | None:
        """Start a step while the device works on the one before, and then wait for that one's result."""
        self._plan_at_work = None
        if (plan := self._plan()) is not None:
            self._plan_at_work = plan
            self._in_flight.append((plan, self.runner.run(plan)))
            if len(self._in_flight) < self.runner.depth:
                return None
        if not self._in_flight:
            return None
        self._plan_at_work, pending = self._in_flight.popleft()
        return pending()

    def _run_or_shrink(self) -> StepResult | None:
        """Where memory runs out, start again with less: without the proposer, if no plan is to blame."""
        try:
            return self._run()
        except Exception as error:
            plan = self._plan_at_work
            if not (self._host.alone and is_out_of_memory(error)) or (plan is None and self._proposer is None):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            self.failed = True
            if plan is not None:
                self._shortage.shrink(plan, error)
            self._restart()
            if plan is None:
                self._proposer = None
            self._shortage.warn()
            return None

    def _run_exports(self) -> None:
        """Their callers are waiting, and there may be no next step. This does not wait for the device."""
        if self.scheduler.tables.has_exports:
            self.runner.run(StepPlan(self.scheduler.tables.take_changes(), Decodes.none(), []))()

    def _announce(self, news: list[Request]) -> None:
        for request in news:
            self._counters.time_news(request)
            request.notify()
            if request.ended:
                self._live.discard(request)

    def _restart(self) -> None:
        """With an empty pool. Each request goes on from the tokens that it has."""
        unfinished, ended = self.scheduler.dissolve()
        self._empty_pool()
        # Filled before it is seen, or a caller would take the engine for idle and start a second beside it.
        self.scheduler = self._new_scheduler(0, unfinished)
        self._announce(ended)

    def _empty_pool(self) -> None:
        # At once, since a traceback may keep the runner alive.
        with contextlib.suppress(Exception):
            self.runner.free()
        with contextlib.suppress(Exception):
            if self._proposer is not None:
                self._proposer.free()
        self._in_flight.clear()

    def _new_scheduler(self, pages: int, requests: Iterable[Request] = ()) -> Scheduler:
        options, capacity = self._options, self._shortage.capacity
        tier = HostTier(self._host_rows, self._counters) if self._host_rows else None
        tables = PageTables(capacity, options.enable_prefix_caching, pages, tier)
        stages = self._host.model.stages
        scheduler = Scheduler(tables, options.max_num_seqs, capacity.step_tokens, self._counters, stages)
        for request in requests:
            scheduler.add(request)
        return scheduler
