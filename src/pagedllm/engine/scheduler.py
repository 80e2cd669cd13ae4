"""Choosing the tokens of each step.

There are no phases: a step hands its token budget to requests that have tokens left to compute, oldest
first. Several plans may be outstanding; their results are recorded in order.
"""

from collections import OrderedDict, deque
from dataclasses import asdict, dataclass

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
    chunks: int = 0  # not in Stats; over steps, it is the mean batch size

    def for_stats(self) -> dict[str, int]:
        return {name: value for name, value in asdict(self).items() if name != "chunks"}


class _Draft:
    """A plan in the making."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.requests: list[Request] = []
        self.chunks: list[Chunk] = []
        self._scoring_budget = MOST_SCORED_TOKENS

    def room_for(self, request: Request) -> int:
        count = min(request.next_chunk_limit, self.budget)
        return min(count, self._scoring_budget) if request.scores_prompt else count

    def add(self, request: Request, count: int) -> None:
        self.requests.append(request)
        self.chunks.append(request.plan_chunk(count))
        self.budget -= count
        if request.scores_prompt:
            self._scoring_budget -= count


class Scheduler:
    def __init__(self, tables: PageTables, max_requests: int, max_tokens: int, counters: Counters) -> None:
        self.tables = tables
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # these hold no pages
        self.running: dict[Request, None] = {}  # oldest first
        self.parked: dict[Request, None] = {}  # ended, but holding pages for their heirs
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._counters = counters
        self._outstanding: deque[list[Request]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting[request] = None
        if request.extension is not None and request.extension.parent is not None:
            self.waiting.move_to_end(request, last=False)  # it continues a call that was admitted long ago

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        self.waiting.pop(request, None)
        if request in self.running and not request.in_flight:
            self._retire(request)
        elif request in self.parked:
            self._unpark(request)

    def plan(self) -> StepPlan:
        draft = _Draft(self._max_tokens)
        if self._continue_running(draft):
            self._admit_waiting(draft)
        self._counters.peak_running = max(self._counters.peak_running, len(self.running))
        self._outstanding.append(draft.requests)
        return StepPlan(draft.chunks, self.tables.allocator.total, self.tables.take_copies())

    def record(self, plan: StepPlan, result: StepResult) -> list[Request]:
        """Take in the oldest outstanding plan's result. Returns the requests that have news."""
        self._counters.steps += 1
        self._counters.chunks += len(plan.chunks)
        advanced = []
        for index, (request, chunk) in enumerate(zip(self._outstanding.popleft(), plan.chunks, strict=True)):
            request.computed += len(chunk.tokens)
            self.tables.publish(request, chunk.start)
            if request.finish_reason is None and request.record(chunk, index, result):
                self._counters.generated_tokens += 1
                advanced.append(request)
            if request.finish_reason == "parked":
                self.parked[request] = self.running.pop(request)
            elif request.finish_reason is not None and not request.in_flight:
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
                if self._preempt_parked():
                    continue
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
        admitted: list[Request] = []
        for _, request in zip(range(seats), self.waiting, strict=False):
            if not draft.room_for(request):
                break
            if not self._fork(request):
                prefix, next_key = self.tables.find_prefix(request)
                if next_key is not None and next_key in in_progress:
                    continue  # it keeps its seat, and takes the shared pages once they are computed
                if not self._open(request, prefix, alone=not (self.running or admitted)):
                    break
            self._count_admission(request)
            count = draft.room_for(request)
            self.tables.reserve(request, request.planned + count)
            draft.add(request, count)
            in_progress.add(self.tables.key_in_progress(request))
            admitted.append(request)
        for request in admitted:
            self.running[request] = None
            del self.waiting[request]

    def _fork(self, request: Request) -> bool:
        """Start `request` on its parent's pages, if the parent still has them and there is room."""
        extension = request.extension
        if extension is None or (parent := extension.parent) is None or parent not in self.parked:
            return False
        assert parent.extension is not None
        return self.tables.fork(request, parent, extension.inherited, last_heir=parent.extension.heirs == 1)

    def _open(self, request: Request, prefix: list[int], alone: bool) -> bool:
        """Running requests free pages by themselves, so parked ones give way only to a request that is alone."""
        while not self.tables.open(request, prefix):
            if not (alone and self._preempt_parked()):
                return False
        return True

    def _count_admission(self, request: Request) -> None:
        if request.extension is not None and (parent := request.extension.parent) is not None:
            assert parent.extension is not None
            request.extension.parent, request.cached_tokens = None, 0
            parent.extension.heirs -= 1
            if not parent.extension.heirs and parent in self.parked:
                self._unpark(parent)
        elif request.cached_tokens is None:
            request.cached_tokens = request.computed
            self._counters.prompt_tokens += request.prompt_length
            self._counters.cached_tokens += request.computed

    def _preempt_parked(self) -> bool:
        if not self.parked:
            return False
        self._unpark(next(reversed(self.parked)))
        self._counters.preemptions += 1
        return True

    def _unpark(self, request: Request) -> None:
        self.tables.close(request)
        del self.parked[request]

    def _preempt(self, request: Request) -> None:
        self._retire(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self._counters.preemptions += 1

    def _retire(self, request: Request) -> None:
        self.tables.close(request)
        del self.running[request]
