"""Going on with less when memory runs out: the user's own code may have taken what the engine had counted on."""

from dataclasses import replace

from pagedllm.engine.capacity import Capacity
from pagedllm.errors import PoolGrowthError
from pagedllm.step import StepPlan


def shrunk(capacity: Capacity, plan: StepPlan, error: BaseException) -> Capacity:
    """A smaller one, after `plan` has failed. Each time it is less, so that in the end requests run or are refused."""
    tokens = len(plan.decodes.seats) + sum(len(chunk.tokens) for chunk in plan.chunks)
    if tokens > 1 and not isinstance(error, PoolGrowthError):
        return replace(capacity, step_tokens=tokens // 2)
    changes = plan.changes
    seats = max(1, changes.state_slots * 3 // 4) if changes.state_slots else capacity.seats
    return replace(capacity, pages=changes.pool_pages * 3 // 4, seats=seats)
