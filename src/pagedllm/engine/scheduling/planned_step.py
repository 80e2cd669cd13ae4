"""A plan in the making, which the scheduler keeps until its result is recorded."""

from __future__ import annotations

from array import array

from pagedllm.engine.requests.request import Request
from pagedllm.step import MOST_SCORED_TOKENS, Chunk


class PlannedStep:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.requests: list[Request] = []
        self.chunks: list[Chunk] = []
        self.coasting: list[Request] = []
        self.blocks = False  # the next plan has to wait for this one's result
        self.needs_tokens = False  # some of its requests would miss a step that was planned before its result
        self._scoring_budget = MOST_SCORED_TOKENS

    def room_for(self, request: Request) -> int:
        room = self.budget
        if request.found.scores_prompt:
            room = min(room, max(0, request.reusable_tokens - request.planned) + self._scoring_budget)
        return request.chunk_size(room)

    def add(self, request: Request, count: int, *draft: array[int]) -> None:
        chunk = request.plan_chunk(count, *draft)
        self.requests.append(request)
        self.chunks.append(chunk)
        self.budget = max(0, self.budget - len(chunk.tokens))
        self.blocks |= bool(draft)
        self.needs_tokens |= bool(chunk.draws and not request.draws_plainly)
        if chunk.scoring is not None:
            self._scoring_budget = max(0, self._scoring_budget - len(chunk.scoring.targets))
