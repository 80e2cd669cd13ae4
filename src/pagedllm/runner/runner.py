"""Running a plan on a model that is on one device."""

import contextlib
from collections.abc import Callable

import torch

from pagedllm.models.paged_model import PagedModel
from pagedllm.runner.batch import pack
from pagedllm.runner.logprobs import token_logprobs
from pagedllm.runner.pool import Pool
from pagedllm.runner.sampler import sample
from pagedllm.step import NO_TOKEN, Chunk, StepPlan, StepResult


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
            self.pool.copy(plan.copies)
            result = StepResult()
            # Embeddings get a pass of their own: some models treat them differently from tokens.
            for embedded in (False, True):
                if chunks := {
                    n: chunk for n, chunk in enumerate(plan.chunks) if (chunk.embeddings is not None) == embedded
                }:
                    row = pack(list(chunks.values()), self._page_size, device)
                    _read(chunks, self._model.forward(row, self.pool.caches), result)
            if result.logits and device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # callers read them from streams of their own
            return result


def _read(chunks: dict[int, Chunk], logits: torch.Tensor, result: StepResult) -> None:
    """Draw, score and keep from `logits`, `[rows, vocab]` in the order that `pack` gives."""
    draws = {index: chunk.draw for index, chunk in chunks.items() if chunk.draw is not None}
    if draws:
        result.tokens.update(zip(draws, sample(logits[: len(draws)], list(draws.values())).tolist(), strict=True))

    asking = [
        (row, index, draw.sampling.logprobs)
        for row, (index, draw) in enumerate(draws.items())
        if draw.sampling.logprobs is not None and result.tokens[index] != NO_TOKEN
    ]
    if asking:
        rows, indices, alternatives = zip(*asking, strict=True)
        found = token_logprobs(logits[list(rows)], [result.tokens[index] for index in indices], alternatives)
        result.logprobs.update(zip(indices, found, strict=True))

    row = len(draws)
    for index, chunk in chunks.items():
        if chunk.scoring is not None:
            targets, count = chunk.scoring.targets, len(chunk.scoring.targets)
            wanted = [chunk.scoring.alternatives] * count
            result.prompt_logprobs[index] = token_logprobs(logits[row : row + count], targets, wanted)
            row += count
        if chunk.keep:
            result.logits[index] = logits[row : row + chunk.keep]
            row += chunk.keep
