"""The `PagedLLM` class."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM, LangSmithParams, LanguageModelInput
from langchain_core.outputs import Generation, GenerationChunk, LLMResult
from langchain_core.prompt_values import ChatPromptValue, PromptValue, StringPromptValue
from langchain_core.runnables import RunnableConfig

from langchain_pagedllm import results, together
from langchain_pagedllm.base import Configs, PagedModel, for_stream
from langchain_pagedllm.messages import Turns, has_images, to_dicts
from langchain_pagedllm.together import Request
from pagedllm import CompletionOutput, InvalidRequestError, RequestOutput
from pagedllm.adapter import Chat, Text, hide_salt, usage


class PagedLLM(PagedModel[str], BaseLLM):
    """Text in, text out: in place of `HuggingFacePipeline` or `VLLM`, with their arguments."""

    apply_chat_template: bool = True
    """Whether text becomes a user's turn, and a chat prompt keeps its roles, where the model has a template."""

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        if return_exceptions:  # BaseLLM would give one input's error to all
            return self._batch(inputs, config, return_exceptions, kwargs)
        return super().batch(inputs, config, **kwargs)

    async def abatch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        if return_exceptions:
            return await self._abatch(inputs, config, return_exceptions, kwargs)
        return await super().abatch(inputs, config, **kwargs)

    def stream(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[str]:
        return super().stream(input, config, **hide_salt(kwargs))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[str]:
        return super().astream(input, config, **hide_salt(kwargs))

    def generate(
        self, prompts: list[str], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        return BaseLLM.generate(self._keyed({"stop": stop, **kwargs}), prompts, stop, callbacks, **hide_salt(kwargs))

    async def agenerate(
        self, prompts: list[str], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        keyed = await self._akeyed({"stop": stop, **kwargs})
        return await BaseLLM.agenerate(keyed, prompts, stop, callbacks or None, **hide_salt(kwargs))

    def generate_prompt(
        self, prompts: list[PromptValue], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        return self.generate([_to_string(prompt) for prompt in prompts], stop, callbacks, **kwargs)

    async def agenerate_prompt(
        self, prompts: list[PromptValue], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        return await self.agenerate([_to_string(prompt) for prompt in prompts], stop, callbacks, **kwargs)

    @property
    def _llm_type(self) -> str:
        return "pagedllm"

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        return {**super()._identifying_params, "apply_chat_template": self.apply_chat_template}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self._traced("llm", stop=stop, **kwargs)

    def _convert_input(self, model_input: LanguageModelInput) -> PromptValue:
        # Validation would turn Turns into a plain string.
        return StringPromptValue.model_construct(text=_to_string(super()._convert_input(model_input)))

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        requests = self._requests(prompts, stop=stop, **kwargs)
        return self._result(requests, together.answer(self._model(), requests))

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        await self._model().allm()
        requests = self._requests(prompts, stop=stop, **kwargs)
        return self._result(requests, await together.aanswer(self._model(), requests))

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        request, totals = for_stream(*self._requests([prompt], stop=stop, **kwargs)), results.StreamTotals()
        with closing(self._model().llm().stream(request.prompt, request.params, lora_request=request.lora)) as deltas:
            for delta in deltas:
                if chunk := self._chunk(request, delta, totals):
                    if run_manager:
                        run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        llm = await self._model().allm()
        request, totals = for_stream(*self._requests([prompt], stop=stop, **kwargs)), results.StreamTotals()
        async with aclosing(llm.astream(request.prompt, request.params, lora_request=request.lora)) as deltas:
            async for delta in deltas:
                if chunk := self._chunk(request, delta, totals):
                    if run_manager:
                        await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk

    def _requests(self, prompts: list[str], apply_chat_template: bool | None = None, **call: Any) -> list[Request]:
        fields, lora = self._chat_fields(call), self._lora(call)
        params = self._params(**call)
        wanted = self.apply_chat_template if apply_chat_template is None else apply_chat_template
        templated = wanted and self._model().has_chat_template
        return [
            Request(self._templated(text, fields) if templated else Text(text, False), params, lora) for text in prompts
        ]

    def _templated(self, text: str, fields: dict[str, Any]) -> Chat | Text:
        return Chat(text.messages, **fields) if isinstance(text, Turns) else Text(text, chat=fields)

    def _result(self, requests: list[Request], outputs: list[RequestOutput]) -> LLMResult:
        generations: list[Any] = [
            [self._generation(request, answer) for answer in output.outputs]
            for request, output in zip(requests, outputs, strict=True)
        ]
        llm_output = {"model_name": self.model_name, "token_usage": results.total_usage(map(usage, outputs))}
        return LLMResult(generations=generations, llm_output=llm_output)

    def _generation(self, request: Request, answer: CompletionOutput) -> Generation:
        results.warn_if_only_reasoning(answer)
        return Generation(text=answer.content, generation_info=self._info(request, answer))

    def _chunk(self, request: Request, delta: RequestOutput, totals: results.StreamTotals) -> GenerationChunk | None:
        (answer,) = delta.outputs
        info = self._info(request, answer)
        if counts := totals.add(delta):
            info["token_usage"] = counts
        return GenerationChunk(text=answer.content, generation_info=info or None) if answer.content or info else None

    def _info(self, request: Request, answer: CompletionOutput) -> dict[str, Any]:
        info = results.generation_info(answer, self.model_name, request.params.logprobs)
        return info | ({"reasoning": answer.reasoning} if answer.reasoning else {})


def _to_string(prompt: PromptValue) -> str:
    if not isinstance(prompt, ChatPromptValue):
        return prompt.to_string()
    if any(map(has_images, prompt.to_messages())):
        raise InvalidRequestError("PagedLLM reads only text, but a message has an image. Use ChatPagedLLM.")
    text = Turns(prompt.to_string())
    text.messages = to_dicts(prompt.to_messages())
    return text
