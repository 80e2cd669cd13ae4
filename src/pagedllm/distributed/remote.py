"""An engine's view of a model that is held by its workers."""

from collections.abc import Callable
from dataclasses import replace

from pagedllm.distributed.workers import Workers
from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.runner.runner import Pending, steps_ahead
from pagedllm.step import StepPlan, StepResult


class RemoteHost:
    alone = False

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        facts: list[ModelFacts] = workers.ask("facts")
        self.model = replace(facts[-1], runs_user_code=any(each.runs_user_code for each in facts))
        self._page_bytes = 0

    def page_limit(self, draft: PagedModel | None, options: Options, step_tokens: int) -> tuple[int, str]:
        limits, settings, sizes = zip(*self.workers.ask("page_limit", options, step_tokens), strict=True)
        self._page_bytes = sum(sizes)
        return min(limits), settings[0]

    def runner(self, options: Options, pages: int) -> "_RemoteRunner":
        self.workers.tell("start", options, pages)
        return _RemoteRunner(self.workers, steps_ahead(self.model), self._page_bytes, pages)

    def ready(self, sent: int, idle: bool) -> int:
        return sent

    def seeds(self, seeds: list[int], identity: Callable[[], object]) -> list[int]:
        return seeds


class _RemoteRunner:
    def __init__(self, workers: Workers, depth: int, page_bytes: int, pages: int) -> None:
        self._workers = workers
        self.depth = depth
        self._page_bytes = page_bytes
        self.kv_bytes = pages * page_bytes
        self._in_flight = 0

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def run(self, plan: StepPlan) -> Pending:
        self.kv_bytes = plan.changes.pool_pages * self._page_bytes
        self._in_flight += 1
        self._workers.tell("run", plan)
        return self._result

    def free(self) -> None:
        if self._in_flight:
            self._workers.stop()  # or the next runner would take these results for its own
        self._workers.tell("free")

    def _result(self) -> StepResult:
        result: StepResult = self._workers.reply()
        self._in_flight -= 1
        return result
