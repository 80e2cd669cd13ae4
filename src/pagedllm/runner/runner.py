"""Running a plan on a model that is on one device."""

import contextlib
from collections.abc import Callable

import torch

from pagedllm.models.paged_model import PagedModel
from pagedllm.runner.batch import pack
from pagedllm.runner.logprobs import token_logprobs
from pagedllm.runner.pool import Pool
from pagedllm.runner.sampler import sample
from pagedllm.step import NO_TOKEN, StepPlan, StepResult


class Runner:
    def __init__(self, model: PagedModel, page_size: int, pages: int) -> None:
        self._model = model
        self._page_size = page_size
        self.pool = Pool(model, page_size)
        self.pool.grow(pages)

    def fence(self) -> Callable[[], None]:
        """Call this on a caller's thread, and its result on the engine's: steps then follow the caller's work."""
        device = self._model.device
        if device.type != "cuda":
            return lambda: None
        event = torch.cuda.current_stream(device).record_event()
        return lambda: torch.cuda.current_stream(device).wait_event(event)

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepResult:
        device = self._model.device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            self.pool.grow(plan.pool_pages)
            logits = self._model.forward(pack(plan.chunks, self._page_size, device), self.pool.caches)
            return _read(plan, logits)


def _read(plan: StepPlan, logits: torch.Tensor) -> StepResult:
    """Draw and score from `logits`, `[rows, vocab]` in the order that `pack` gives."""
    result = StepResult()
    draws = {index: chunk.draw for index, chunk in enumerate(plan.chunks) if chunk.draw is not None}
    if draws:
        result.tokens = dict(zip(draws, sample(logits[: len(draws)], list(draws.values())).tolist(), strict=True))

    asking = [
        (row, index, draw.sampling.logprobs)
        for row, (index, draw) in enumerate(draws.items())
        if draw.sampling.logprobs is not None and result.tokens[index] != NO_TOKEN
    ]
    if asking:
        rows, indices, alternatives = zip(*asking, strict=True)
        found = token_logprobs(logits[list(rows)], [result.tokens[index] for index in indices], alternatives)
        result.logprobs = dict(zip(indices, found, strict=True))

    row = len(draws)
    for index, chunk in enumerate(plan.chunks):
        if chunk.scoring is not None:
            targets, count = chunk.scoring.targets, len(chunk.scoring.targets)
            wanted = [chunk.scoring.alternatives] * count
            result.prompt_logprobs[index] = token_logprobs(logits[row : row + count], targets, wanted)
            row += count
    return result
