"""An engine's view of a model that is held by its workers."""

from collections.abc import Callable
from dataclasses import replace

from pagedllm.distributed.workers import Workers
from pagedllm.models.paged_model import ModelFacts
from pagedllm.options import Options
from pagedllm.runner.memory import Footprint
from pagedllm.runner.runner import Pending, steps_ahead
from pagedllm.step import StepPlan, StepResult


class RemoteHost:
    alone = False

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        facts: list[ModelFacts] = workers.ask("facts")
        self.model = replace(facts[-1], runs_user_code=any(each.runs_user_code for each in facts))

    def runner(self, options: Options) -> "_RemoteRunner":
        return _RemoteRunner(self.workers, steps_ahead(self.model), sum(self.workers.ask("start", options)))

    def ready(self, sent: int, idle: bool) -> int:
        return sent

    def seeds(self, seeds: list[int], identity: Callable[[], object]) -> list[int]:
        return seeds

    def on_any_rank(self, found: bool) -> bool:
        return found


class _RemoteRunner:
    def __init__(self, workers: Workers, depth: int, page_bytes: int) -> None:
        self._workers = workers
        self.depth = depth
        self._page_bytes = page_bytes
        self.kv_bytes = 0
        self._in_flight = 0

    def page_limit(self, draft: Footprint | None, owned: bool) -> tuple[int, str]:
        limit: tuple[int, str] = min(self._workers.ask("page_limit"))
        return limit

    def open(self, pages: int, slots: int, preallocate: bool) -> None:
        self.kv_bytes = self._workers.ask("open", pages, slots, preallocate)[0] * self._page_bytes

    def open_host_tier(self) -> tuple[int, int]:
        size: tuple[int, int] = self._workers.ask("open_host_tier")[0]
        return size

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def run(self, plan: StepPlan) -> Pending:
        self.kv_bytes = plan.changes.pool_pages * self._page_bytes
        self._in_flight += 1
        self._workers.tell("run", plan)
        return self._result

    def free(self) -> None:
        self.kv_bytes = 0
        if self._in_flight:
            self._workers.stop()  # or the next steps would take these results for their own
            self._in_flight = 0
        self._workers.tell("free")

    def _result(self) -> StepResult:
        result: StepResult = self._workers.reply()
        self._in_flight -= 1
        return result
