"""The `LLM` class."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, Self

import torch

from pagedllm.backend import media
from pagedllm.columns import Columns
from pagedllm.engine import adapters, call
from pagedllm.engine.engine import Engine
from pagedllm.engine.lifecycle import registry
from pagedllm.engine.off_loop import off_loop
from pagedllm.errors import EngineError
from pagedllm.lora_request import LoRARequest
from pagedllm.models import loading
from pagedllm.models.adapters.selection import Active
from pagedllm.models.processors import find_preprocessors
from pagedllm.models.watching.changes import autocast_dtype
from pagedllm.options import Options
from pagedllm.outputs import Likelihood, RequestOutput, Stats
from pagedllm.sampling_params import SamplingParams
from pagedllm.text import given
from pagedllm.text.batch import Batch, Loras
from pagedllm.text.defaults import default_params, end_tokens
from pagedllm.text.encoder import Encoder
from pagedllm.text.grammar import Grammars
from pagedllm.text.images.settings import ImageSettings
from pagedllm.text.images.vision import Vision
from pagedllm.text.job import Setting
from pagedllm.text.prompts import Chat, Conversation, Prompt
from pagedllm.text.scoring import Continuation
from pagedllm.text.tools import Tool, ToolChoice

Params = SamplingParams | Sequence[SamplingParams] | None

_CLOSED = "This LLM has been closed."


class LLM:
    """A model that answers batches of prompts, with vLLM's interface. Any thread or coroutine may call it.

    Args:
        model: A hub id, a folder, or a loaded model, which is neither copied nor changed.
        tokenizer: A tokenizer or an image-text model's processor, or its hub id or folder. By default, the model's own.
        dtype: "auto" (the checkpoint's), "float32", "float16" or "bfloat16".
        trust_remote_code: Whether the checkpoint's own Python code may run.
        model_kwargs: More arguments for `from_pretrained`.
        allowed_local_media_path: The folder under which a prompt may name image files. By default, none.
        allowed_media_domains: The hosts from which a prompt's images may be downloaded. By default, none.
        limit_mm_per_prompt: The most images in a prompt, as in `{"image": 64}`, which is the default.
        mm_processor_kwargs: Arguments for the processor, such as `{"do_image_splitting": False}`.
        **options: `max_num_seqs`, `max_num_batched_tokens`, `max_model_len`, `gpu_memory_utilization`,
            `kv_cache_memory_bytes`, `cpu_offload_kv_bytes`, `block_size`, `enable_prefix_caching`, `kv_cache_dtype`,
            `enforce_eager`, `batch_invariant`, `per_token_hooks`, `speculative_config`, `enable_lora`, `max_loras`,
            `max_lora_rank`, `max_cpu_loras`, `tensor_parallel_size` and `pipeline_parallel_size`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        tokenizer: Any = None,
        dtype: str | torch.dtype = "auto",
        trust_remote_code: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        *,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
        allowed_media_domains: Collection[str] | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        settings = Options().updated(options)  # a mistake should not cost a download
        self._images = ImageSettings(
            allowed_local_media_path, allowed_media_domains, limit_mm_per_prompt, mm_processor_kwargs
        )
        if isinstance(model, str | os.PathLike) and "device_map" not in (model_kwargs or {}):
            _note_idle_gpus(settings.ranks)
        if isinstance(model, str | os.PathLike) and settings.ranks > 1:
            from pagedllm.engine.lifecycle import parallel  # DTensor takes a second to import

            named = (os.fspath(model), loading.parse_dtype(dtype), trust_remote_code, dict(model_kwargs or {}))
            self._model = parallel.open_model(parallel.Checkpoint(*named), settings)
        elif isinstance(model, str | os.PathLike):
            self._model = loading.load_model(
                model, dtype, trust_remote_code, model_kwargs, self._images.most_images > 0
            )
        else:
            self._model = loading.borrow(model, dtype, model_kwargs)
        self._preprocessors = find_preprocessors(tokenizer, self._model, trust_remote_code, model_kwargs)
        self._tokenizer = self._preprocessors.tokenizer
        self._live: dict[Batch, Engine] = {}
        self._attachment = held = registry.attachment(self._model)
        if isinstance(model, str | os.PathLike):
            held.owned = held.private = True
        previous = held.options
        held.configure(options, by=self)
        try:
            self._engine()
        except BaseException:
            held.options = previous
            raise

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._engine().limits.max_model_len

    def get_tokenizer(self) -> Any:
        """The tokenizer; `None` for a model that was built in memory and given none."""
        return self._tokenizer

    def stats(self) -> Stats:
        """The state and counters of the model's engine."""
        return self._attachment.stats()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in order.

        A prompt is a string, `{"prompt_token_ids": [...]}` or `{"prompt": ..., "multi_modal_data": {"image": ...}}`.
        `sampling_params` is one object or one for each prompt; without it the model's `generation_config`
        decides. `lora_request` is likewise one or one each; without it the model runs as it stands.
        With `return_exceptions`, a failed prompt's place holds its error and the others go on.
        """
        return self._run(self._prompts(prompts, sampling_params, lora_request, return_exceptions), use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        trust_control_tokens: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template. Messages may hold images.

        `tools` are functions or their JSON schemas. `tool_choice` is "auto", "none", "required" or names one.
        `enable_thinking` turns reasoning on or off, where the template can. A control token that a message spells,
        such as `<|im_start|>`, stays text unless `trust_control_tokens` is set.
        """
        settings = Chat(
            (),
            tools,
            tool_choice,
            chat_template_kwargs,
            None,
            enable_thinking,
            trust_control_tokens,
            mm_processor_kwargs,
        )
        chats = given.chats(messages, settings)
        return self._run(self._prompts(chats, sampling_params, lora_request, return_exceptions), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        trust_control_tokens: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput]:
        """Yield the answer to one prompt or conversation as it grows. Closing the stream cancels the request.

        Each item has one output, which holds only what is new.
        """
        settings = Chat(
            (),
            tools,
            tool_choice,
            chat_template_kwargs,
            None,
            enable_thinking,
            trust_control_tokens,
            mm_processor_kwargs,
        )
        batch = self._prompts([given.single(prompt, settings)], sampling_params, lora_request, False)
        engine = self._prepare(batch, streams=True)

        def deltas() -> Generator[RequestOutput]:
            with self._tracking(batch, engine), closing(call.Call(engine, batch.requests)) as updates:
                yield from map(batch.delta, updates)

        return deltas()

    def loglikelihood(
        self,
        contexts: Prompt | Conversation | Iterable[Prompt | Conversation],
        continuations: Continuation | Iterable[Continuation],
        *,
        cache_salt: str | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
    ) -> list[Likelihood]:
        """Each continuation's `(logprob, is_greedy)` after its context, in order.

        Give one context for each continuation, or one for all. What contexts share is computed once.
        """
        prompts, scored = given.pairs(contexts, continuations)
        params = SamplingParams(temperature=0, cache_salt=cache_salt)
        return self._run(Batch(prompts, params, lora_request, self._active(), False, scored), use_tqdm)

    async def agenerate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """`generate` for asyncio. Cancelling the task cancels its requests."""
        return await self._arun(self._prompts(prompts, sampling_params, lora_request, return_exceptions), use_tqdm)

    async def achat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        trust_control_tokens: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """`chat` for asyncio."""
        settings = Chat(
            (),
            tools,
            tool_choice,
            chat_template_kwargs,
            None,
            enable_thinking,
            trust_control_tokens,
            mm_processor_kwargs,
        )
        chats = given.chats(messages, settings)
        return await self._arun(self._prompts(chats, sampling_params, lora_request, return_exceptions), use_tqdm)

    async def astream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        trust_control_tokens: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for asyncio."""
        settings = Chat(
            (),
            tools,
            tool_choice,
            chat_template_kwargs,
            None,
            enable_thinking,
            trust_control_tokens,
            mm_processor_kwargs,
        )
        batch = self._prompts([given.single(prompt, settings)], sampling_params, lora_request, False)
        engine = await self._aprepare(batch, streams=True)
        with self._tracking(batch, engine):
            async with aclosing(call.async_updates(engine, batch.requests)) as updates:
                async for update in updates:
                    yield batch.delta(update)

    def close(self) -> None:
        """Fail this object's calls in progress, free the pool and let go of the model."""
        if self._model is not None:
            self._model = None
            for batch, engine in list(self._live.items()):
                batch.abandon()
                engine.cancel(batch.requests, EngineError(_CLOSED))
            self._attachment.withdraw(self)
            self._attachment.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An LLM cannot be copied or pickled. Share it among threads, or make one in each process.")

    def _open_model(self) -> Any:
        if (model := self._model) is None:
            raise EngineError(_CLOSED)
        return model

    def _engine(self, asked: int | None = None, loras: Sequence[LoRARequest] = ()) -> Engine:
        return self._attachment.engine(self._open_model(), asked, loras)

    def _params(self, params: Params) -> SamplingParams | Sequence[SamplingParams]:
        return default_params(self._open_model().generation_config) if params is None else params

    def _active(self) -> Active:
        """Asked before any await, and once for all of a batch's parts, so that no later switch reaches the call."""
        return self._attachment.active(self._open_model())

    def _prompts(self, prompts: Any, params: Params, loras: Loras, return_exceptions: bool) -> Batch:
        return Batch(given.prompts(prompts), self._params(params), loras, self._active(), return_exceptions)

    def _prepare(self, batch: Batch, streams: bool = False, asked: int | None = None) -> Engine:
        engine = batch.load_adapters(partial(self._engine, asked))
        ends = end_tokens(self._open_model().generation_config, self._tokenizer)
        grammars = Grammars(self._tokenizer, engine.limits.vocab_size, ends)
        setting = Setting(self._tokenizer, engine.limits, ends, call.new_salt(engine), streams, grammars)
        model = self._open_model()
        encoder = Encoder(self._tokenizer, engine.limits, new_vision(self), partial(_look, model, engine))
        with self._tracking(batch, engine):
            batch.prepare(setting, encoder, partial(adapters.choose, model, engine, active=batch.active))
        return engine

    async def _aprepare(self, batch: Batch, streams: bool = False) -> Engine:
        """Tokenising a large batch, or probing a model that has changed, would stall the event loop."""
        device = self._open_model().device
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
            self._open_model()  # an earlier `close` has not seen this batch
            yield
        finally:
            del self._live[batch]

    def _run(self, batch: Batch, use_tqdm: bool) -> list[Any]:
        with batch.progress(use_tqdm) as progress:
            while not batch.is_done:
                engine = self._prepare(batch)
                with self._tracking(batch, engine):
                    call.Call(engine, batch.requests).wait(lambda update: batch.note(update, progress))
                batch.collect(progress)
        return batch.results

    async def _arun(self, batch: Batch, use_tqdm: bool) -> list[RequestOutput]:
        with batch.progress(use_tqdm) as progress:
            while not batch.is_done:
                engine = await self._aprepare(batch)
                with self._tracking(batch, engine):
                    async with aclosing(call.async_updates(engine, batch.requests)) as updates:
                        async for update in updates:
                            batch.note(update, progress)
                await asyncio.to_thread(batch.collect, progress)
        return batch.results


def loaded_model(llm: LLM) -> Any:
    """The transformers model of `llm`, for the framework adapters."""
    return llm._open_model()


def adapter_key(llm: LLM, lora: LoRARequest | None) -> bytes:
    """What tells the adapter that a call would run with from any other, for the framework adapters."""
    engine = llm._engine(None, [lora] if lora else [])
    return adapters.choose(llm._open_model(), engine, lora).key


def new_vision(llm: LLM) -> Vision:
    """What reads the images of one call of `llm`."""
    return Vision(llm._preprocessors, llm._images)


def _look(model: Any, engine: Engine, inputs: Any, salt: bytes) -> tuple[list[int], Columns]:
    return media.of_prompt(model, engine, inputs.to(device=engine.model.device, dtype=model.dtype), salt)


def _note_idle_gpus(used: int) -> None:
    if used < (visible := torch.cuda.device_count()) and "WORLD_SIZE" not in os.environ:
        logging.getLogger("pagedllm").warning(
            "pagedllm is using %d of the %d visible GPUs. tensor_parallel_size or pipeline_parallel_size uses more.",
            used,
            visible,
        )
