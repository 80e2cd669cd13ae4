"""The `LLM` class: what users call. `opening.py` loads its model, and `calls.py` runs its batches."""

import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

import torch

from pagedllm import vllm_names
from pagedllm.calls import Calls
from pagedllm.checks import require, require_integer
from pagedllm.lora_request import LoRARequest
from pagedllm.opening import Opening
from pagedllm.outputs import BeamSearchOutput, Likelihood, RequestOutput, Stats
from pagedllm.sampling_params import BeamSearchParams, SamplingParams
from pagedllm.text import given
from pagedllm.text.batch import Batch, Loras, ProgressBar
from pagedllm.text.chat.tools import Tool, ToolChoice
from pagedllm.text.given import ChatKeywords, PromptKeywords
from pagedllm.text.prompts import Conversation, Prompt
from pagedllm.text.scoring import Continuation

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model that answers batches of prompts, with vLLM's interface. Any thread or coroutine may call it.

    Args:
        model: A hub id, a folder, or a loaded model, which is neither copied nor changed.
        tokenizer: A tokenizer or an image-text model's processor, or its hub id or folder. By default, the model's own.
        dtype: "auto" (the checkpoint's), "float32", "float16" or "bfloat16".
        trust_remote_code: Whether the checkpoint's own Python code may run.
        model_kwargs: More arguments for `from_pretrained`.
        **options: Any of these. vLLM's others are accepted if they cannot change an answer, and otherwise refused.

            For loading: `revision`, `tokenizer_revision`, `code_revision`, `download_dir`, `hf_token`, `hf_overrides`,
            `quantization`, `skip_tokenizer_init` and `language_model_only`.

            For calls: `seed`, `chat_template`, `generation_config` and `override_generation_config`.

            For images: `allowed_local_media_path`, `allowed_media_domains`, `limit_mm_per_prompt` and
            `mm_processor_kwargs`. By default no file or URL is opened, and a prompt may have 64 images.

            For the engine: `max_num_seqs`, `max_num_batched_tokens`, `max_model_len`, `gpu_memory_utilization`,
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
        **options: Any,
    ) -> None:
        opening = Opening(dtype, trust_remote_code, model_kwargs, options)
        opened = opening.model(model)
        preprocessors = opening.preprocessors(tokenizer, opened)
        self._defaults = opening.defaults
        self._calls = Calls(opened, preprocessors, opening.images, opening.seed, opening.fits_pool)
        self._attachment = held = self._calls.attachment
        if isinstance(model, str | os.PathLike):
            held.owned, held.private, held.hub = True, True, opening.hub
        held.options.give(opening.options, self._calls)
        try:
            self._calls.engine()
        except BaseException:
            held.options.withdraw(self._calls)
            raise

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._calls.limits(self._calls.engine()).max_model_len

    def get_tokenizer(self) -> Any:
        """The tokenizer; `None` for a model that was built in memory and given none."""
        return self._calls.preprocessors.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What vLLM decodes with by default: its own defaults, but for those that the `generation_config` names."""
        return self._defaults.vllms(self._calls.model().generation_config)

    def get_world_size(self, include_dp: bool = True) -> int:
        """How many ranks hold the model. There is no data parallelism to include."""
        return self._attachment.options.loaded.ranks

    def stats(self) -> Stats:
        """The state and counters of the model's engine."""
        return self._attachment.stats()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: ProgressBar = True,
        return_exceptions: bool = False,
        **keywords: Unpack[PromptKeywords],
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in order.

        A prompt is a string, a list of token ids, a `TextPrompt` or a `TokensPrompt`. `sampling_params` is one object
        or one for each prompt; without it the model's `generation_config` decides. `lora_request` is likewise one or
        one each; without it the model runs as it stands. With `return_exceptions`, a failed prompt's place holds its
        error and the others go on. `tokenization_kwargs` and `mm_processor_kwargs` hold for every prompt.
        """
        batch = self._batch(given.prompts(prompts), sampling_params, lora_request, keywords, return_exceptions)
        return self._calls.run(batch, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: Loras = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        tool_choice: ToolChoice = "auto",
        enable_thinking: bool | None = None,
        trust_control_tokens: bool = False,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template. Messages may hold images.

        The prompt opens a new turn, unless `add_generation_prompt` is False or `continue_final_message` is True.
        `tools` are functions or their JSON schemas. `tool_choice` is "auto", "none", "required" or names one.
        `enable_thinking` turns reasoning on or off, where the template can. A control token that a message spells,
        such as `<|im_start|>`, stays text unless `trust_control_tokens` is set.
        """
        keywords = ChatKeywords(
            priority=priority,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            tokenization_kwargs=tokenization_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            tool_choice=tool_choice,
            enable_thinking=enable_thinking,
            trust_control_tokens=trust_control_tokens,
        )
        chats = given.chats(messages, keywords)
        batch = self._batch(chats, sampling_params, lora_request, keywords, return_exceptions, ChatKeywords)
        return self._calls.run(batch, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Generator[RequestOutput]:
        """Yield the answer to one prompt or conversation as it grows. Closing the stream cancels the request.

        Each item has one output, which holds only what is new. `keywords` are those of `chat`.
        """
        prompts = [given.single(prompt, keywords)]
        return self._calls.stream(self._batch(prompts, sampling_params, lora_request, keywords, False, ChatKeywords))

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: Loras = None,
        use_tqdm: ProgressBar = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """The best `beam_width` sequences for each prompt. At most `concurrency_limit` prompts are searched at once."""
        require(isinstance(params, BeamSearchParams), "params", "BeamSearchParams", type(params))
        require_integer("concurrency_limit", concurrency_limit, 1, optional=True)
        beams = params.clone()
        batch = self._calls.batch(given.prompts(prompts), SamplingParams(temperature=0), lora_request, beams=beams)
        return self._calls.search(batch, beams.beam_width, concurrency_limit, use_tqdm)

    def loglikelihood(
        self,
        contexts: Prompt | Conversation | Iterable[Prompt | Conversation],
        continuations: Continuation | Iterable[Continuation],
        *,
        cache_salt: str | None = None,
        lora_request: Loras = None,
        use_tqdm: ProgressBar = True,
    ) -> list[Likelihood]:
        """Each continuation's `(logprob, is_greedy)` after its context, in order.

        Give one context for each continuation, or one for all. What contexts share is computed once.
        """
        prompts, scored = given.pairs(contexts, continuations)
        params = SamplingParams(temperature=0, cache_salt=cache_salt)
        return self._calls.run(self._calls.batch(prompts, params, lora_request, continuations=scored), use_tqdm)

    async def agenerate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: ProgressBar = True,
        return_exceptions: bool = False,
        **keywords: Unpack[PromptKeywords],
    ) -> list[RequestOutput]:
        """`generate` for asyncio. Cancelling the task cancels its requests."""
        batch = self._batch(given.prompts(prompts), sampling_params, lora_request, keywords, return_exceptions)
        return await self._calls.arun(batch, use_tqdm)

    async def achat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: ProgressBar = True,
        return_exceptions: bool = False,
        **keywords: Unpack[ChatKeywords],
    ) -> list[RequestOutput]:
        """`chat` for asyncio."""
        chats = given.chats(messages, keywords)
        batch = self._batch(chats, sampling_params, lora_request, keywords, return_exceptions, ChatKeywords)
        return await self._calls.arun(batch, use_tqdm)

    async def astream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> AsyncGenerator[RequestOutput]:
        """`stream` for asyncio."""
        prompts = [given.single(prompt, keywords)]
        batch = self._batch(prompts, sampling_params, lora_request, keywords, False, ChatKeywords)
        async with aclosing(self._calls.astream(batch)) as deltas:
            async for delta in deltas:
                yield delta

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empty the prefix cache and the host tier. Whatever the arguments, calls in progress keep their own pages."""
        self._calls.engine().forget_prefixes()
        return True

    def close(self) -> None:
        """Fail this object's calls in progress, free the pool and let go of the model."""
        if self._calls.is_open:
            self._calls.close()
            self._attachment.options.withdraw(self._calls)
            self._attachment.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An LLM cannot be copied or pickled. Share it among threads, or make one in each process.")

    if not TYPE_CHECKING:  # which would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            vllm_names.refuse_attribute(name)
            return object.__getattribute__(self, name)

    def _batch(
        self,
        prompts: Sequence[Any],
        params: Params,
        loras: Loras,
        keywords: Mapping[str, Any],
        return_exceptions: bool,
        known: type = PromptKeywords,
    ) -> Batch:
        overrides = given.overrides(keywords, known)
        params = self._defaults.of_call(self._calls.model().generation_config) if params is None else params
        return self._calls.batch(prompts, params, loras, return_exceptions=return_exceptions, overrides=overrides)
