"""Where an engine's steps run. This one is the engine's own process; others span several."""

from collections.abc import Callable
from typing import Protocol

from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.runner.memory import Footprint
from pagedllm.runner.runner import Pending, Runner
from pagedllm.step import StepPlan


class Steps(Protocol):
    """What the engine needs of a runner."""

    @property
    def depth(self) -> int:
        """How many steps may be in flight."""

    @property
    def kv_bytes(self) -> int: ...

    def page_limit(self, draft: Footprint | None, owned: bool) -> tuple[int, str]:
        """The most pages that the pool may have, and the option that would allow more."""

    def open(self, pages: int, slots: int, preallocate: bool) -> None: ...

    def open_host_tier(self) -> tuple[int, int]:
        """How many pages it holds, and the size of one over all ranks."""

    def fence(self) -> Callable[[], None]: ...

    def run(self, plan: StepPlan) -> Pending: ...

    def free(self) -> None: ...


class Host(Protocol):
    alone: bool  # no other rank has to take the same steps, so it may change its plans by itself

    @property
    def model(self) -> ModelFacts: ...

    def runner(self, options: Options) -> Steps: ...

    def ready(self, sent: int, idle: bool) -> int:
        """How many of the commands that callers have `sent` so far may be carried out before the next step."""

    def seeds(self, seeds: list[int], identity: Callable[[], object]) -> list[int]:
        """The seeds that a call's requests are to use. `identity` describes the call."""

    def on_any_rank(self, found: bool) -> bool:
        """For the engine's thread. Every rank with a scheduler asks at the same point."""


class LocalHost:
    alone = True

    def __init__(self, model: PagedModel) -> None:
        self.model = model

    def runner(self, options: Options) -> Steps:
        return Runner(self.model, options)

    def ready(self, sent: int, idle: bool) -> int:
        return sent

    def seeds(self, seeds: list[int], identity: Callable[[], object]) -> list[int]:
        return seeds

    def on_any_rank(self, found: bool) -> bool:
        return found
