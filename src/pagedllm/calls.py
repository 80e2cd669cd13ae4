"""Taking the batches of one `LLM` through its model's engine, on a thread or in a coroutine."""

import asyncio
import random
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pagedllm.backend import media
from pagedllm.backend.run import everywhere
from pagedllm.columns import Columns
from pagedllm.engine import adapters, call
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.lifecycle.option_layers import calling_as
from pagedllm.engine.off_loop import off_loop
from pagedllm.engine.requests.limits import Limits
from pagedllm.engine.requests.request import Request
from pagedllm.errors import EngineError, UnsupportedError
from pagedllm.lora_request import LoRARequest
from pagedllm.models.processors import Preprocessors
from pagedllm.models.watching.changes import autocast_dtype
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.batch import Batch, Loras, ProgressBar
from pagedllm.text.beams import run_searches
from pagedllm.text.defaults import end_tokens
from pagedllm.text.encoder import Encoder
from pagedllm.text.grammars.grammar import Grammars
from pagedllm.text.images.settings import ImageSettings
from pagedllm.text.images.vision import Vision
from pagedllm.text.job import Setting

_CLOSED = "This LLM has been closed."


class Calls:
    def __init__(
        self, model: Any, preprocessors: Preprocessors, images: ImageSettings, seed: int | None, fits_pool: bool
    ) -> None:
        """If it `fits_pool`, `max_model_len` is no more than the pool holds."""
        self._model, self._fits_pool = model, fits_pool
        self.preprocessors, self.images = preprocessors, images
        self.attachment = registry.attachment(model)
        self._seeds = None if seed is None else random.Random(seed)
        self._live: dict[Batch, Engine] = {}

    @property
    def is_open(self) -> bool:
        return self._model is not None

    def model(self) -> Any:
        if (model := self._model) is None:
            raise EngineError(_CLOSED)
        return model

    def engine(self, asked: int | None = None, loras: Sequence[LoRARequest] = ()) -> Engine:
        # A split model's options are fixed, and the end of a run would stop its workers.
        if (run := everywhere.current) is not None and self.attachment.options.loaded.ranks == 1:
            run.adopt(self.attachment)
        with calling_as(self):
            return self.attachment.engine(self.model(), asked, loras)

    def limits(self, engine: Engine) -> Limits:
        own = engine.limits.with_length(engine.model, self.attachment.options.max_model_len(self))
        return replace(own, max_model_len=min(own.max_model_len, own.pool_tokens)) if self._fits_pool else own

    def close(self) -> None:
        """Fail the calls in progress, and let go of the model."""
        self._model = None
        for batch, engine in list(self._live.items()):
            batch.abandon()
            engine.cancel(batch.requests, EngineError(_CLOSED))

    def batch(
        self, prompts: Sequence[Any], params: SamplingParams | Sequence[SamplingParams], loras: Loras, **more: Any
    ) -> Batch:
        # Asked before any await, and once for all of a batch's parts, so that no later switch reaches the call.
        active = self.attachment.active(self.model())
        return Batch(prompts, params, loras, active, self._draw_seed, **more)

    def run(self, batch: Batch, use_tqdm: ProgressBar) -> list[Any]:
        with batch.progress(use_tqdm) as progress:
            while not batch.is_done:
                engine = self._prepare(batch)
                with self._tracking(batch, engine):
                    call.Call(engine, batch.requests).wait(lambda update: batch.note(update, progress))
                batch.collect(progress)
        return batch.results

    async def arun(self, batch: Batch, use_tqdm: ProgressBar) -> list[RequestOutput]:
        with batch.progress(use_tqdm) as progress:
            while not batch.is_done:
                engine = await self._aprepare(batch)
                with self._tracking(batch, engine):
                    async with aclosing(call.async_updates(engine, batch.requests)) as updates:
                        async for update in updates:
                            batch.note(update, progress)
                await asyncio.to_thread(batch.collect, progress)
        return batch.results

    def stream(self, batch: Batch) -> Generator[RequestOutput]:
        """A bad prompt raises at once, and not at the first item."""
        engine = self._prepare(batch, streams=True)

        def deltas() -> Generator[RequestOutput]:
            with self._tracking(batch, engine), closing(call.Call(engine, batch.requests)) as updates:
                yield from map(batch.delta, updates)

        return deltas()

    async def astream(self, batch: Batch) -> AsyncGenerator[RequestOutput]:
        engine = await self._aprepare(batch, streams=True)
        with self._tracking(batch, engine):
            async with aclosing(call.async_updates(engine, batch.requests)) as updates:
                async for update in updates:
                    yield batch.delta(update)

    def search(self, batch: Batch, width: int, at_once: int | None, use_tqdm: ProgressBar) -> list[Any]:
        """For a batch of beam searches, of which at most so many run `at_once`."""
        if self.attachment.peers is not None and self.attachment.options.loaded.pipeline_parallel_size > 1:
            raise UnsupportedError(
                "Under torchrun every rank runs beam_search, but only the last stage has the logits. Use "
                "tensor_parallel_size, or start the script with plain python."
            )

        def step(engine: Engine, requests: list[Request]) -> None:
            batch.requests = requests
            with self._tracking(batch, engine):
                call.Call(engine, requests).wait(blocking=False)

        with batch.progress(use_tqdm) as progress:
            while not batch.is_done:
                engine = self._prepare(batch)
                searches, fit = batch.searches, max(1, engine.options.max_num_seqs // width)
                for start in range(0, len(searches), size := min(at_once or fit, fit)):
                    run_searches(engine, group := searches[start : start + size], width, partial(step, engine))
                    progress.update(len(group))
                batch.collect(progress)
        return batch.results

    def _draw_seed(self) -> int:
        return call.draw_seed() if self._seeds is None else self._seeds.getrandbits(62)

    def _prepare(self, batch: Batch, streams: bool = False, asked: int | None = None) -> Engine:
        engine = batch.load_adapters(partial(self.engine, asked))
        model, tokenizer, limits = self.model(), self.preprocessors.tokenizer, self.limits(engine)
        ends = end_tokens(model.generation_config, tokenizer)
        grammars = Grammars(tokenizer, limits.vocab_size, ends)
        setting = Setting(tokenizer, limits, ends, call.new_salt(engine), streams, grammars)
        vision = Vision(self.preprocessors, self.images.with_arguments(batch.overrides.processor_arguments))
        encoder = Encoder(tokenizer, limits, vision, partial(_look, model, engine), batch.overrides)
        with self._tracking(batch, engine):
            batch.prepare(setting, encoder, partial(adapters.choose, model, engine, active=batch.active))
        return engine

    async def _aprepare(self, batch: Batch, streams: bool = False) -> Engine:
        """Tokenising a large batch, or probing a model that has changed, would stall the event loop."""
        device = self.model().device
        dtype = autocast_dtype(device)  # it belongs to this thread
        asked = registry.now()

        def prepare() -> Engine:
            with nullcontext() if dtype is None else torch.autocast(device.type, dtype):
                return self._prepare(batch, streams, asked)

        await asyncio.sleep(0)  # so that gathered calls have all asked before the model is inspected
        try:
            return await off_loop(prepare)
        except asyncio.CancelledError:
            batch.abandon()  # the thread would go on, and `asyncio.run` waits for it
            raise

    @contextmanager
    def _tracking(self, batch: Batch, engine: Engine) -> Iterator[None]:
        self._live[batch] = engine
        try:
            self.model()  # an earlier `close` has not seen this batch
            yield
        finally:
            del self._live[batch]


def _look(model: Any, engine: Engine, inputs: Any, salt: bytes) -> tuple[list[int], Columns]:
    return media.of_prompt(model, engine, inputs.to(device=engine.model.device, dtype=model.dtype), salt)
