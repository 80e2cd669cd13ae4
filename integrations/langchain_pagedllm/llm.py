"""The `PagedLLM` class."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any, NamedTuple

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM, LangSmithParams, LanguageModelInput
from langchain_core.outputs import Generation, GenerationChunk, LLMResult
from langchain_core.prompt_values import ChatPromptValue, PromptValue, StringPromptValue
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import run_in_executor

from langchain_pagedllm import results, together
from langchain_pagedllm.base import Configs, PagedModel, for_stream
from langchain_pagedllm.closing import until_abandoned
from langchain_pagedllm.errors import as_langchains
from langchain_pagedllm.messages import Turns, has_images, to_dicts
from langchain_pagedllm.migration import Migration, Words
from pagedllm import CompletionOutput, InvalidRequestError, RequestOutput
from pagedllm.frameworks import Ask, Chat, Text, astream, hide_salt, stream, usage


class _Call(NamedTuple):
    prompts: list[str]
    requests: list[Ask]
    migration: Migration | None


class PagedLLM(PagedModel[str], BaseLLM):
    """Text in, text out: in place of `HuggingFacePipeline` or `VLLM`, with their arguments."""

    apply_chat_template: bool | None = None
    """Whether text becomes a user's turn, and a chat prompt keeps its roles, where the model has a template.

    By default it does. But with `pipeline=` or `from_model_id`, the default is to send and return what
    `HuggingFacePipeline` would.
    """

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
        return until_abandoned(super().stream(input, config, **hide_salt(kwargs)))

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
        call = self._call(prompts, stop=stop, **kwargs)
        return self._result(call, together.answer(self._runner(), call.requests))

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        call = await self._acall(prompts, stop=stop, **kwargs)
        return self._result(call, await together.aanswer(self._runner(), call.requests))

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        call = self._call([prompt], stop=stop, **kwargs)
        to_chunk = self._chunker(call)
        with as_langchains(), closing(stream(self._model().llm(), for_stream(*call.requests))) as deltas:
            for delta in deltas:
                if chunk := to_chunk(delta):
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
        call = await self._acall([prompt], stop=stop, **kwargs)
        to_chunk = self._chunker(call)
        with as_langchains():
            async with aclosing(astream(await self._model().allm(), for_stream(*call.requests))) as deltas:
                async for delta in deltas:
                    if chunk := to_chunk(delta):
                        if run_manager:
                            await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                        yield chunk

    def _call(self, prompts: list[str], apply_chat_template: bool | None = None, **call: Any) -> _Call:
        fields, lora, patience = self._chat_fields(call), self._lora(call), self._patience(call)
        layers = self._layers(**call)
        pipeline = self._pipeline_call(layers)
        params, migration = self._params(layers, pipeline), None
        wanted = self.apply_chat_template if apply_chat_template is None else apply_chat_template
        sent: list[Any]
        if wanted is None and pipeline is not None:
            given = {name: value for layer in layers for name, value in layer.items()}
            tokenizer = self._model().llm().get_tokenizer()
            migration = Migration(pipeline, tokenizer, not given.get("skip_prompt", True), bool(given.get("stop")))
            # A pipeline's end tokens are in stop_token_ids. `LLM` would add the tokenizer's, which stock does not.
            params.ignore_eos |= not given.keys() & {"stop_token_ids", "structured_outputs"}
            sent = [{"prompt_token_ids": pipeline.tokens(str(text))} for text in prompts]
        elif wanted is not False and self._model().has_chat_template:
            sent = [self._templated(text, fields) for text in prompts]
        else:
            sent = [Text(text, False) for text in prompts]
        return _Call(prompts, [Ask(prompt, params, lora, patience) for prompt in sent], migration)

    async def _acall(self, prompts: list[str], **call: Any) -> _Call:
        await self._model().allm()
        if self._model().is_pipeline:  # which tokenises the prompts
            return await run_in_executor(None, self._call, prompts, **call)
        return self._call(prompts, **call)

    def _templated(self, text: str, fields: dict[str, Any]) -> Chat | Text:
        return Chat(text.messages, **fields) if isinstance(text, Turns) else Text(text, chat=fields)

    def _result(self, call: _Call, outputs: list[RequestOutput]) -> LLMResult:
        generations: list[Any] = [
            [self._generation(call, index, output, answer) for answer in output.outputs]
            for index, output in enumerate(outputs)
        ]
        llm_output = {"model_name": self.model_name, "token_usage": results.total_usage(map(usage, outputs))}
        return LLMResult(generations=generations, llm_output=llm_output)

    def _generation(self, call: _Call, index: int, output: RequestOutput, answer: CompletionOutput) -> Generation:
        info = self._info(call.requests[index], answer)
        if call.migration is not None:
            return Generation(text=call.migration.whole(str(call.prompts[index]), output, answer), generation_info=info)
        results.warn_if_only_reasoning(answer)
        return Generation(text=answer.content, generation_info=info)

    def _chunker(self, call: _Call) -> Callable[[RequestOutput], GenerationChunk | None]:
        totals, words = results.StreamTotals(), call.migration and Words(call.migration)

        def to_chunk(delta: RequestOutput) -> GenerationChunk | None:
            (answer,) = delta.outputs
            text, info = words.add(delta) if words else answer.content, self._info(call.requests[0], answer)
            if counts := totals.add(delta):
                info["token_usage"] = counts
            return GenerationChunk(text=text, generation_info=info or None) if text or info else None

        return to_chunk

    def _info(self, request: Ask, answer: CompletionOutput) -> dict[str, Any]:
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
