"""Starting waiting requests on a parent's pages, a cached prefix or none, with what a step has left over."""

import time

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.page_tables import PageTables, Prefix
from pagedllm.engine.requests.request import Request
from pagedllm.engine.scheduling.adapter_turns import AdapterTurns
from pagedllm.engine.scheduling.parked import Parked
from pagedllm.engine.scheduling.planned_step import PlannedStep
from pagedllm.engine.scheduling.waiting import Waiting


class Admission:
    def __init__(
        self,
        tables: PageTables,
        waiting: Waiting,
        running: dict[Request, None],
        parked: Parked,
        max_requests: int,
        counters: Counters,
    ) -> None:
        self._tables, self._waiting, self._running, self._parked = tables, waiting, running, parked
        self._max_requests = max_requests
        self._counters = counters
        self.crowded = False  # the last admissions ended for want of a seat or of pages
        self.oversized: list[Request] = []  # they would not fit even with the pool to themselves

    def admit(self, step: PlannedStep) -> None:
        seats = self._max_requests - len(self._running)
        self.crowded = not seats
        if not (self._waiting and seats and step.budget):
            return
        in_progress = {self._tables.key_in_progress(request) for request in self._running}
        admitted: list[Request] = []
        turns = AdapterTurns(self._running)
        for free, request in zip(range(seats, 0, -1), self._waiting, strict=False):
            # The callers of parked requests will be back at once, unless they have stalled.
            reserved = free <= min(len(self._parked), self._max_requests // 2) and not request.continues
            if reserved and not self._parked.preempt(only_stalled=True):
                self.crowded = True
                break
            if not step.room_for(request):
                break
            if not turns.take(request):
                continue
            if not self._fork(request):
                prefix, next_key = self._tables.find_prefix(request)
                if next_key is not None and next_key in in_progress:
                    continue  # it keeps its seat, and takes the shared pages once they are computed
                alone = not (self._running or admitted)
                if not alone and self._tables.defers(request, prefix):
                    continue
                if not self._open(request, prefix, alone):
                    if alone:
                        self.oversized.append(request)
                    self.crowded = True
                    break
            self._count_admission(request)
            count, rest, budget = step.room_for(request), len(request.tokens) - request.planned, step.budget
            # A chunk may be cut short, as before an image. The next request must not count on the pages of the rest.
            self._tables.reserve(request, request.planned + max(count, min(rest, budget)))
            if count:
                step.add(request, count)
            in_progress.add(self._tables.key_in_progress(request))
            admitted.append(request)
            if rest > budget:
                break
        for request in admitted:
            self._running[request] = None
            self._waiting.admit(request)

    def _fork(self, request: Request) -> bool:
        """Start `request` on its parent's pages, if the parent still has them and there is room."""
        extension = request.extension
        if extension is None or (parent := extension.parent) is None or parent not in self._parked:
            return False
        assert parent.extension is not None
        return self._tables.fork(request, parent, extension.inherited, last_heir=parent.extension.heirs == 1)

    def _open(self, request: Request, prefix: Prefix, alone: bool) -> bool:
        """Running requests free pages by themselves, so only stalled ones give way, unless `request` is alone."""
        while not self._tables.open(request, prefix, self._waiting):
            if not self._parked.preempt(only_stalled=not alone):
                return False
        return True

    def _count_admission(self, request: Request) -> None:
        if request.extension is not None and (parent := request.extension.parent) is not None:
            assert parent.extension is not None
            request.extension.parent, request.cached_tokens = None, 0
            request.first_token_at = parent.first_token_at
            parent.extension.heirs -= 1
            if not parent.extension.heirs and parent in self._parked:
                self._parked.release(parent)
        elif request.cached_tokens is None:
            request.cached_tokens = request.computed
            self._counters.prompt_tokens += request.prompt_length
            self._counters.cached_tokens += request.computed
            self._counters.queueing.add(time.perf_counter() - request.created_at)
        elif request.was_evicted:
            request.was_evicted = False
            self._counters.recomputed_tokens += len(request.tokens) - 1 - request.computed
