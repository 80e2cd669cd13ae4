"""Choosing the tokens of each step.

There are no phases: a step hands its token budget to requests that have tokens left to compute, oldest
first. Several plans may be outstanding; their results are recorded in order.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from pagedllm.engine.page_tables import PageTables
from pagedllm.engine.request import Request
from pagedllm.step import MOST_SCORED_TOKENS, Chunk, StepPlan, StepResult


@dataclass(slots=True)
class Counters:
    """The fields of `Stats` that only rise. They outlive a scheduler."""

    steps: int = 0
    peak_running: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class _Draft:
    """A plan in the making."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.requests: list[Request] = []
        self.chunks: list[Chunk] = []
        self._scoring_budget = MOST_SCORED_TOKENS

    def room_for(self, request: Request) -> int:
        count = min(len(request.tokens) - request.planned, self.budget)
        return min(count, self._scoring_budget) if request.scores_prompt else count

    def add(self, request: Request, count: int) -> None:
        start, end = request.planned, request.planned + count
        draw = request.draw() if end == len(request.tokens) else None
        scoring = request.scoring(start, end)
        self.requests.append(request)
        self.chunks.append(Chunk(start, request.tokens[start:end], request.pages[:], draw, scoring))
        request.planned = end
        self.budget -= count
        if scoring is not None:
            self._scoring_budget -= count


class Scheduler:
    def __init__(self, tables: PageTables, max_requests: int, max_tokens: int, counters: Counters) -> None:
        self.tables = tables
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # these hold no pages
        self.running: dict[Request, None] = {}  # oldest first
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._counters = counters
        self._outstanding: deque[list[Request]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        self.waiting.pop(request, None)
        if request in self.running and not request.in_flight:
            self._retire(request)

    def plan(self) -> StepPlan:
        draft = _Draft(self._max_tokens)
        if self._continue_running(draft):
            self._admit_waiting(draft)
        self._counters.peak_running = max(self._counters.peak_running, len(self.running))
        self._outstanding.append(draft.requests)
        return StepPlan(draft.chunks, self.tables.allocator.total)

    def record(self, plan: StepPlan, result: StepResult) -> list[Request]:
        """Take in the oldest outstanding plan's result. Returns the requests that have news."""
        self._counters.steps += 1
        advanced = []
        for index, (request, chunk) in enumerate(zip(self._outstanding.popleft(), plan.chunks, strict=True)):
            request.computed += len(chunk.tokens)
            self.tables.publish(request, chunk.start)
            if chunk.scoring is not None:
                # After a preemption, positions that were scored before come round again.
                request.prompt_logprobs[chunk.start :] = result.prompt_logprobs[index]
            if chunk.draw is not None and request.finish_reason is None:
                if index in result.logprobs:
                    request.logprobs.append(result.logprobs[index])
                request.append(result.tokens[index])
                self._counters.generated_tokens += 1
                advanced.append(request)
            if request.finish_reason is not None and not request.in_flight:
                self._retire(request)
        return advanced

    def _continue_running(self, draft: _Draft) -> bool:
        """Returns whether the pool had room for all of them."""
        roomy = True
        for request in list(self.running):
            if request not in self.running:
                break
            count = draft.room_for(request)
            if not count or request.finish_reason is not None:
                continue
            while not self.tables.reserve(request, request.planned + count):
                roomy = False
                newest = next(reversed(self.running))
                if newest.in_flight:
                    return False
                self._preempt(newest)
                if newest is request:
                    return False
            draft.add(request, count)
        return roomy

    def _admit_waiting(self, draft: _Draft) -> None:
        seats = self._max_requests - len(self.running)
        if not (self.waiting and seats and draft.budget):
            return
        in_progress = {self.tables.key_in_progress(request) for request in self.running}
        admitted = []
        for _, request in zip(range(seats), self.waiting, strict=False):
            prefix, next_key = self.tables.find_prefix(request)
            if next_key is not None and next_key in in_progress:
                continue  # it keeps its seat, and takes the shared pages once they are computed
            if not draft.room_for(request) or not self.tables.open(request, prefix):
                break
            if request.cached_tokens is None:
                request.cached_tokens = request.computed
                self._counters.prompt_tokens += request.prompt_length
                self._counters.cached_tokens += request.computed
            count = draft.room_for(request)
            self.tables.reserve(request, request.planned + count)
            draft.add(request, count)
            in_progress.add(self.tables.key_in_progress(request))
            admitted.append(request)
        for request in admitted:
            self.running[request] = None
            del self.waiting[request]

    def _preempt(self, request: Request) -> None:
        self._retire(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self._counters.preemptions += 1

    def _retire(self, request: Request) -> None:
        self.tables.close(request)
        del self.running[request]
