"""Choosing what drafts tokens for the scheduler. A draft changes how soon tokens come, never which."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

from pagedllm.devices import is_gpu
from pagedllm.engine.pages.capacity import Capacity
from pagedllm.engine.requests.request import Request
from pagedllm.engine.speculation.draft_model import DraftModel
from pagedllm.engine.speculation.prompt_lookup import PromptLookup
from pagedllm.errors import UnsupportedError
from pagedllm.models.paged_model import ModelFacts
from pagedllm.options import Options
from pagedllm.runner.runner import Runner

# While a step waits for its weights, this many rows cost little more than one.
_GPU_ROWS, _CPU_ROWS = 64, 12
_LEAST_CHANCE = 0.3


class Proposer(Protocol):
    @property
    def kv_bytes(self) -> int: ...

    def would_propose(self, running: Collection[Request]) -> bool:
        """Asked while a step is in flight: whether to wait for its tokens, and not plan ahead."""

    def propose(self, running: Collection[Request]) -> dict[Request, array[int]]:
        """Asked while no step is in flight."""

    def free(self) -> None: ...


def make_proposer(model: ModelFacts, draft: Runner | None, options: Options, capacity: Capacity) -> Proposer | None:
    settings = options.speculation
    if draft is not None and (model.paging.state_tokens or draft.model.paging.state_tokens):
        raise UnsupportedError("A draft model cannot be used with recurrent layers: their state cannot be taken back.")
    # A hook would see the drafts, and may keep count.
    if settings is None or model.paging.state_tokens or (model.runs_user_code and draft is None):
        return None
    rows = _GPU_ROWS if is_gpu(model.device) else _CPU_ROWS
    most = settings.num_speculative_tokens
    if draft is not None:
        own = replace(capacity, pages=capacity.pages // len(model.paging.windows), paging=draft.model.paging)
        return DraftModel(draft, options, own, rows, most or 3, model.vocab_size)
    return PromptLookup(rows, _LEAST_CHANCE, most or 7, settings.prompt_lookup_min, settings.prompt_lookup_max)
