"""Going on with less when memory runs out: the user's own code may have taken what the engine had counted on."""

import logging
from dataclasses import replace

from pagedllm.engine.counters import Counters
from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.requests.request import Request
from pagedllm.errors import EngineError, PoolGrowthError
from pagedllm.step import StepPlan

_SHRUNK_STEPS = 1000  # until an engine that is never idle first tries its whole capacity again
_log = logging.getLogger("pagedllm")


class Shortage:
    """How much of its capacity an engine may use for now."""

    def __init__(self, capacity: Capacity, counters: Counters, pool_setting: str) -> None:
        self.capacity = self._whole = capacity
        self._counters = counters
        self._pool_setting = pool_setting
        self._shrunk_steps = _SHRUNK_STEPS
        self._regrow_at: int | None = None  # a count of steps

    def shrink(self, plan: StepPlan, error: BaseException) -> None:
        """After `plan` has failed. Each time it leaves less, so that in the end requests run or are refused."""
        self._regrow_at = self._counters.steps + self._shrunk_steps
        tokens = len(plan.decodes.seats) + sum(len(chunk.tokens) for chunk in plan.chunks)
        tokens = min(tokens, self.capacity.step_tokens)  # a span may have taken more
        if tokens > 1 and not isinstance(error, PoolGrowthError):
            self.capacity = replace(self.capacity, step_tokens=tokens // 2)
            return
        changes = plan.changes
        seats = max(1, changes.state_slots * 3 // 4) if changes.state_slots else self.capacity.seats
        self.capacity = replace(self.capacity, pages=changes.pool_pages * 3 // 4, seats=seats)

    def regrow(self) -> bool:
        """Returns whether it is time to try all of it again. Each try waits twice as long as the last."""
        if self._regrow_at is None or self._counters.steps < self._regrow_at:
            return False
        self.capacity, self._regrow_at = self._whole, None
        self._shrunk_steps *= 2
        return True

    def warn(self) -> None:
        _log.warning(
            "pagedllm ran out of memory, and goes on with %d tokens a step and %d pages. To spare the retry, lower "
            "max_num_batched_tokens or %s.",
            *(self.capacity.step_tokens, self.capacity.pages, self._pool_setting),
        )

    def refusal(self, request: Request) -> EngineError:
        return EngineError(
            f"The device ran out of memory, and what is left cannot hold this request's {len(request.tokens):,} "
            f"tokens. Free some, lower max_model_len, or set {self._pool_setting} to what can be spared."
        )
