"""Choosing the tokens of each step.

There are no phases: a step hands its token budget to requests that have tokens left to compute, oldest
first. Several plans may be outstanding; their results are recorded in order.

Most requests of a large batch are *coasting*: they decode plainly within a page that they hold. The loops over
those are kept to a few operations each, since on a GPU they bound a small model's speed.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Mapping

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.page_tables import PageTables
from pagedllm.engine.requests.progress import Status
from pagedllm.engine.requests.request import Request
from pagedllm.engine.scheduling.admission import Admission
from pagedllm.engine.scheduling.parked import Parked
from pagedllm.engine.scheduling.planned_step import PlannedStep
from pagedllm.engine.scheduling.waiting import Waiting, greediest
from pagedllm.step import LAST_DRAWN, NO_TOKEN, Decodes, StepPlan, StepResult


class Scheduler:
    def __init__(
        self, tables: PageTables, max_requests: int, max_tokens: int, counters: Counters, stages: int = 1
    ) -> None:
        self._stages = stages
        self.tables = tables
        self.waiting = Waiting()
        self.running: dict[Request, None] = {}  # oldest first
        self.parked = Parked(tables, counters)
        self._admission = Admission(tables, self.waiting, self.running, self.parked, max_requests, counters)
        self._max_tokens = max_tokens
        self._counters = counters
        self._outstanding: deque[PlannedStep] = deque()
        self._ending: set[Request] = set()  # their callers hear of it once no step of theirs is in flight

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def can_plan_ahead(self) -> bool:
        return not any(step.blocks or (step.needs_tokens and self._stages == 1) for step in self._outstanding)

    def add(self, request: Request) -> None:
        self.tables.prepare(request)
        self.waiting.add(request, resumed=request.continues or request.cached_tokens is not None)

    def cancel(self, request: Request) -> None:
        request.status = request.status if request.ended else Status.CANCELLED
        request.coasts_until = request.quiet_until = 0
        self.waiting.discard(request)
        if request in self.running and not request.in_flight:
            self._retire(request)
        elif request in self.parked:
            self.parked.release(request)

    def export(self, request: Request) -> None:
        """Copy out the past of a parked request, if it still has its pages."""
        if request in self.parked:
            self.tables.export(request)

    def take_oversized(self) -> list[Request]:
        """Waiting requests that have outgrown a pool that had to shrink. They block the queue until cancelled."""
        oversized, self._admission.oversized = self._admission.oversized, []
        return oversized

    def dissolve(self) -> tuple[list[Request], list[Request]]:
        """Give up all pages and plans. Returns the requests to add elsewhere, in order, and those that have ended."""
        unfinished = [*self.waiting, *(request for request in reversed(self.running) if not request.ended)]
        for request in (*self.running, *self.parked):
            self.tables.close(request)
        return unfinished, list(self._ending)

    def plan(self, drafts: Mapping[Request, array[int]]) -> StepPlan | None:
        """`None` if nothing can run until a result is recorded. `drafts` are guesses of requests' next tokens."""
        made_way = self._make_way()
        others = [request for request in self.running if request.planned >= request.coasts_until]
        step = PlannedStep(self._max_tokens - len(self.running) + len(others))
        step.blocks = not made_way
        if self._continue(self._turn_pages(others, step), step):
            self._add_drafts(drafts, step)
            self._admission.admit(step)
        else:
            step.blocks = True  # a request can be preempted only when it is not in flight
        coasting = step.coasting = [request for request in self.running if request.planned < request.coasts_until]
        if self._stages > 1:
            # A token reaches the first stage only through the host, so each stage works on its own share.
            share = -(-len(self.running) // self._stages)
            coasting[:] = [request for request in coasting if not request.in_flight][:share]
        if not (coasting or step.chunks):
            return None

        positions = array("i", [request.planned for request in coasting])
        tokens = [LAST_DRAWN if request.planned > request.computed else request.tokens[-1] for request in coasting]
        for request in coasting:
            request.planned += 1
        decodes = Decodes(array("i", [request.seat for request in coasting]), positions, array("i", tokens))
        self._counters.peak_running = max(self._counters.peak_running, len(self.running))
        self._outstanding.append(step)
        saves = self.tables.plan_saves(coasting, step.requests)
        return StepPlan(self.tables.take_changes(), decodes, step.chunks, saves)

    def record(self, result: StepResult) -> list[Request]:
        """Take in the oldest outstanding plan's result. Returns the requests that have news."""
        step, counters, page_size = self._outstanding.popleft(), self._counters, self.tables.page_size
        counters.steps += 1
        counters.chunks += len(step.chunks) + len(step.coasting)
        counters.generated_tokens += len(step.coasting)
        news: list[Request] = []
        if NO_TOKEN in result.decoded:
            for request, token in zip(step.coasting, result.decoded, strict=True):
                request.quiet_until = 0 if token == NO_TOKEN else request.quiet_until
        for request, token in zip(step.coasting, result.decoded, strict=True):
            request.computed = computed = request.computed + 1
            if computed < request.quiet_until and token not in request.spec.stop_tokens:
                request.tokens.append(token)
                if not computed % page_size:
                    self.tables.publish(request, computed - 1)
                continue
            if wanted := not request.ended:
                request.found.take_draws(request.seat, 1, result)
                request.append(token)
            counters.generated_tokens -= not wanted
            self._settle(request, computed - 1, wanted, news)

        for index, (request, chunk) in enumerate(zip(step.requests, step.chunks, strict=True)):
            before = len(request.tokens)
            if advanced := request.record(chunk, index, result):
                new = max(1, len(request.tokens) - before)
                # The caller of a parked request draws a token itself.
                counters.generated_tokens += new * (chunk.draws > 0 or request.status is Status.PARKED)
                counters.draft_tokens += max(0, chunk.draws - 1)
                counters.accepted_tokens += new - 1
            if request.outdates_marks(chunk):
                self.tables.mark(request)
            self._settle(request, chunk.start, advanced, news)
        return news

    def _settle(self, request: Request, start: int, advanced: bool, news: list[Request]) -> None:
        self.tables.publish(request, start)
        if request.status is Status.PARKED:
            del self.running[request]
            self.parked.add(request)
        elif request.ended:
            request.coasts_until = request.quiet_until = 0
            if advanced:
                self._ending.add(request)
            if request.in_flight:
                return
            if request.spec.wants.past and request.status in (Status.STOPPED, Status.COMPLETE):
                self.tables.export(request)
            self._retire(request)
            advanced = request in self._ending
            self._ending.discard(request)
        elif len(request.tokens) > request.restart_at:
            self._requeue(request)
        if advanced:
            news.append(request)

    def _turn_pages(self, requests: list[Request], step: PlannedStep) -> list[Request]:
        """Where pages are plenty, let those coast on that have only come to the end of one. Returns the others."""
        tables, others = self.tables, []
        if tables.allocator.available < (self._max_tokens // tables.page_size + len(requests)) * tables.width:
            return requests
        for request in requests:
            if request.coasts_until and step.budget and request.planned < (last := request.last_position):
                tables.add_place(request)
                request.coasts_until = min(request.planned + tables.page_size, last)
                step.budget -= 1
            else:
                others.append(request)
        return others

    def _continue(self, requests: list[Request], step: PlannedStep) -> bool:
        """Returns whether the pool had room for all of them."""
        roomy = True
        for request in requests:
            if request not in self.running:
                continue
            coasts = self._can_coast(request)
            count = min(1, step.budget) if coasts else step.room_for(request)
            if not count or request.ended:
                continue
            while not self.tables.reserve(request, request.planned + count):
                roomy = False
                if self.parked.preempt():
                    continue
                victim = greediest(self.running) or next(reversed(self.running))
                if victim.in_flight:
                    return False
                self._preempt(victim)
                victim.was_evicted = True
                if victim is request:
                    return False
            if coasts:
                step.budget -= 1
                last = request.last_position
                request.coasts_until = min(self.tables.room(request), last)
                request.quiet_until = 0 if request.is_watched else last
            else:
                step.add(request, count)
        return roomy

    def _make_way(self) -> bool:
        """Let a new call in at the cost of one that has most of the batch. Returns whether that need not wait."""
        newcomer = self.waiting.newcomer if self._admission.crowded else None
        if newcomer is None or (victim := greediest(self.running)) is None:
            return True
        if victim.in_flight:
            return False
        self._preempt(victim)
        self.waiting.promote(newcomer)
        return True

    def _can_coast(self, request: Request) -> bool:
        # Either its last token is next, or the one that is being drawn.
        known = len(request.tokens)
        decoding = request.planned >= (known if request.in_flight else max(known - 1, request.prompt_length))
        # A step that is planned past the end would move the state on, and that cannot be taken back.
        exact = request.spec.wants.past and self.tables.is_stateful
        return decoding and request.planned < request.last_position and request.draws_plainly and not exact

    def _add_drafts(self, drafts: Mapping[Request, array[int]], step: PlannedStep) -> None:
        """A draft gets only the tokens and pages that are left over."""
        for request, draft in drafts.items():
            planned = request in step.requests
            end = len(request.tokens) + len(draft)
            if (planned or request.coasts_until) and len(draft) <= step.budget and self.tables.reserve(request, end):
                if planned:
                    del step.chunks[step.requests.index(request)]
                    step.requests.remove(request)
                    request.planned -= 1
                request.coasts_until = 0
                step.budget += 1
                step.add(request, 1, draft)

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        self._counters.preemptions += 1

    def _requeue(self, request: Request) -> None:
        self._retire(request)
        self.add(request)

    def _retire(self, request: Request) -> None:
        self.tables.close(request)
        del self.running[request]
