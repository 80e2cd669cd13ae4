"""Running a plan on a model that is on one device."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pagedllm.models.paged_model import ModelFacts, PagedModel
from pagedllm.options import Options
from pagedllm.runner import graphs
from pagedllm.runner.batch import Shape, pack, unpack
from pagedllm.runner.pool import Pool
from pagedllm.runner.results import read_result
from pagedllm.runner.sampler import sample
from pagedllm.runner.seats import Seats
from pagedllm.runner.sharing import GroupFinder
from pagedllm.runner.transfer import to_device, to_host
from pagedllm.step import Changes, Chunk, Decodes, StepPlan, StepResult
from pagedllm_kernels.openmp import make_way

Pending = Callable[[], StepResult]  # waits for a step's result


def steps_ahead(model: ModelFacts) -> int:
    """How many steps may be in flight: one for each stage, or one more than a GPU is working on."""
    return model.stages if model.stages > 1 or model.device.type != "cuda" else 2


class Runner:
    def __init__(self, model: PagedModel, options: Options, pages: int, has_peers: bool = False) -> None:
        self._model = model
        self._page_size = options.block_size
        self.depth = steps_ahead(model)
        self.pool = Pool(model, options.block_size)
        self.pool.grow(pages)
        self._finder = None if model.invariant or model.paging.windows[0] else GroupFinder(options.block_size)
        # A graph would replay a hook's first effect for ever, and belongs to one device.
        eager = options.enforce_eager or model.runs_user_code or len(model.devices) > 1
        recorder = None if eager else graphs.recorder_for(model.device)
        self._seats = Seats(model.device, model.placement.parts, ample=recorder is not None)
        self._forward = functools.partial(_forward, model, self.pool, self._seats)
        self._graphs = graphs.Graphs(model.device, self._forward, recorder, has_peers)

    @property
    def kv_bytes(self) -> int:
        return self.pool.bytes

    def fence(self) -> Callable[[], None]:
        """Call this on a caller's thread, and its result on the engine's: steps then follow the caller's work."""
        if self._model.device.type == "cpu":
            make_way()
        gpus = [device for device in self._model.devices if device.type == "cuda"]
        events = [torch.cuda.current_stream(device).record_event() for device in gpus]

        def wait() -> None:
            for device, event in zip(gpus, events, strict=True):
                torch.cuda.current_stream(device).wait_event(event)

        return wait

    def run(self, plan: StepPlan) -> Pending:
        """Start a step. On a GPU this does not wait for it, nor for the one before."""
        with self._on_device():
            self._apply(plan.changes)
            result = StepResult()
            readers = []
            # Embeddings get a pass of their own: some models treat them differently from tokens.
            for decodes, embedded in ((plan.decodes, False), (Decodes.none(), True)):
                chunks = {n: chunk for n, chunk in enumerate(plan.chunks) if (chunk.embeddings is not None) == embedded}
                if chunks or decodes.seats:
                    readers.append(self._start(decodes, chunks, embedded, result))

        def finish() -> StepResult:
            with self._on_device():
                for read in readers:
                    read()
            return result

        return finish

    def free(self) -> None:
        self.pool.free()
        self._graphs.drop()

    def _on_device(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch.inference_mode())
        if self._model.device.type == "cuda":
            stack.enter_context(torch.cuda.device(self._model.device))
        return stack

    def _apply(self, changes: Changes) -> None:
        if self.pool.grows(changes):
            self._graphs.drop()
        self.pool.apply(changes)
        self._seats.apply(changes, self._graphs.drop)
        if changes.seatings and self._finder is not None:
            self._finder.forget()

    def _start(
        self, decodes: Decodes, chunks: dict[int, Chunk], embedded: bool, result: StepResult
    ) -> Callable[[], None]:
        seats, device, paging = self._seats, self._model.device, self._model.paging
        packed = pack(decodes, list(chunks.values()), seats, self._page_size, paging, self._finder)
        # Each length would need a graph of its own.
        stretched = paging.rope is not None and paging.rope.dynamic and packed.shape.stretches
        logits = None if embedded or stretched else self._graphs.run(packed)
        settings = seats.settings[packed.draw_seats]
        if logits is None:
            embeddings = torch.cat([chunk.embeddings for chunk in chunks.values()]) if embedded else None
            logits = self._forward(to_device(packed.buffer(packed.shape), device), packed.shape, embeddings)
        elif len(logits) > len(settings) or (settings["logprobs"] >= 0).any():
            logits = logits.clone()  # they are read after the next replay has started

        if not self._model.has_head:
            return lambda: None
        tokens = logits.new_empty(0, dtype=torch.long)
        if len(settings):
            draws = dict(enumerate((draw for chunk in chunks.values() for draw in chunk.draws), len(decodes.seats)))
            tokens = sample(logits[: len(settings)], settings, packed.draw_positions, draws, self._model.kernels)
            if self.depth > self._model.stages:
                seats.last_drawn.index_copy_(0, to_device(packed.draw_seats.astype(np.int64), device), tokens.int())
        arrived = to_host(tokens)
        return lambda: read_result(chunks, logits, arrived(), settings["logprobs"], result)


def _forward(
    model: PagedModel, pool: Pool, seats: Seats, buffer: Tensor, shape: Shape, embeddings: Tensor | None = None
) -> Tensor:
    return model.forward(unpack(buffer, shape, seats, embeddings), pool.past)
