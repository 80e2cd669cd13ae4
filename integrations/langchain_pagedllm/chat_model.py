"""The `ChatPagedLLM` class."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableBranch, RunnableConfig
from langchain_core.runnables.config import run_in_executor
from pydantic import Field

from langchain_pagedllm import counting, parsing, replies, results, structured, together
from langchain_pagedllm.base import Configs, Layers, PagedModel, for_stream
from langchain_pagedllm.cache import KeyedCache
from langchain_pagedllm.closing import until_abandoned
from langchain_pagedllm.errors import as_langchains
from langchain_pagedllm.messages import has_images, to_dicts, with_instruction, with_pinned_images
from pagedllm import InvalidRequestError, LoRARequest, RequestOutput, StructuredOutputsParams, UnsupportedError
from pagedllm.frameworks import Ask, Chat, LazyModel, astream, describe_schema, hide_salt, stream, usage

_TOOLS_FIRST = "First call any tools that you need. What follows is for your final answer only. "
_LOADING_DEFAULTS: dict[str, Any] = {
    "model": None,
    "dtype": "auto",
    "trust_remote_code": False,
    "model_kwargs": {},
    "engine_kwargs": {},
}


class ChatPagedLLM(PagedModel[AIMessage], BaseChatModel):
    """Messages in, a message out, with tools and structured output: in place of `ChatHuggingFace`."""

    llm: Any = Field(default=None, repr=False)
    """A `PagedLLM`, whose model and settings lie beneath this object's; a `HuggingFacePipeline`; or an `LLM`."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    streaming: bool | None = None
    stream_usage: bool = True

    def __init__(self, model: Any = None, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        if self.profile is None:
            del self.__dict__["profile"]  # it needs the model, so it is made when it is read

    if not TYPE_CHECKING:  # or any misspelled attribute would pass

        def __getattr__(self, name: str) -> Any:
            return self._profile() if name == "profile" else super().__getattr__(name)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return until_abandoned(super().stream(input, config, **kwargs))

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[AIMessage]:
        return self._batch(inputs, config, return_exceptions, kwargs)

    async def abatch(
        self,
        inputs: list[LanguageModelInput],
        config: Configs = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[AIMessage]:
        return await self._abatch(inputs, config, return_exceptions, kwargs)

    def generate(
        self, messages: list[list[BaseMessage]], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        generate = partial(
            BaseChatModel.generate, self._keyed({"stop": stop, **kwargs}), stop=stop, callbacks=callbacks
        )
        if len(messages) < 2 or self.rate_limiter:
            return generate(messages, **kwargs)
        return self._joined(together.run(self._runner(), _one_each(generate, messages, **kwargs), False))

    async def agenerate(
        self, messages: list[list[BaseMessage]], stop: list[str] | None = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        keyed = await self._akeyed({"stop": stop, **kwargs})
        agenerate = partial(BaseChatModel.agenerate, keyed, stop=stop, callbacks=callbacks)
        if len(messages) < 2 or self.rate_limiter:
            return await agenerate(messages, **kwargs)
        return self._joined(await together.arun(self._runner(), _one_each(agenerate, messages, **kwargs), False))

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, strict: bool | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer `tools` to the model. A `tool_choice` of "any" or of a tool's name is enforced by grammar."""
        schemas = [structured.tool_schema(tool) for tool in tools]
        choice = structured.to_tool_choice(tool_choice, schemas)
        if strict and schemas and choice == "auto":
            raise UnsupportedError('strict=True needs tool_choice="any" or a name: only a forced call is constrained.')
        return self.bind(tools=schemas, tool_choice=choice, **kwargs)

    def with_structured_output(
        self,
        schema: Any = None,
        *,
        include_raw: bool = False,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        strict: bool | None = None,
        tools: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Answer with an instance of a Pydantic class, or with a dict for a TypedDict or a JSON schema.

        Every `method` enforces the schema, whatever `strict` is. The prompt shows it as an instruction
        ("json_schema"), as a tool ("function_calling") or not at all ("json_mode"). With `tools`,
        the model may call them instead: the calls are in "raw", and "parsed" is `None`.
        """
        if method not in ("json_schema", "function_calling", "json_mode"):
            raise InvalidRequestError(
                f'method must be "json_schema", "function_calling" or "json_mode", not {method!r}.'
            )
        if schema is None and method != "json_mode":
            raise InvalidRequestError(f'method={method!r} needs a schema. For any JSON object, use method="json_mode".')
        if tools:
            if method == "function_calling" or not include_raw:
                raise InvalidRequestError(
                    'tools needs include_raw=True, which gives their calls a place, and method="json_schema" or '
                    '"json_mode".'
                )
            kwargs["tools"] = [structured.tool_schema(tool) for tool in tools]
        if schema is not None:
            kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}

        if schema is None:
            model = self.bind(response_format={"type": "json_object"}, **kwargs)
        elif method == "function_calling":
            model = self.bind_tools([schema], tool_choice="any", **kwargs)
        elif method == "json_mode":
            model = self.bind(structured_outputs=StructuredOutputsParams(json=structured.json_schema(schema)), **kwargs)
        else:
            response_format = {"type": "json_schema", "json_schema": {"schema": structured.json_schema(schema)}}
            model = self.bind(response_format=response_format, **kwargs)
        parser = parsing.Parser(schema, method == "function_calling", include_raw)
        return model | (_unless_it_calls(parser) if tools else parser)

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], tools: Sequence[Any] | None = None) -> int:
        """The length of the prompt that `messages` and `tools` make, with the template's own tokens.

        System messages alone count as what they add to a prompt, which is what `trim_messages` needs.
        """
        return counting.count(self._model(), self._request(messages, tools=tools).prompt) if messages else 0

    def _profile(self) -> ModelProfile:
        model = self._model()
        return {
            "name": model.name,
            "max_input_tokens": model.context_window - 1,
            "max_output_tokens": model.context_window - 1,
            "text_inputs": True,
            "image_inputs": model.reads_images,
            "audio_inputs": False,
            "video_inputs": False,
            "pdf_inputs": False,
            "text_outputs": True,
            "reasoning_output": model.reasons,
            "tool_calling": model.has_chat_template,
            "tool_choice": model.has_chat_template,
            "structured_output": True,
            "temperature": True,
        }

    @property
    def _llm_type(self) -> str:
        return "pagedllm-chat"

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        return {**super()._identifying_params, "chat_template_kwargs": self.chat_template_kwargs}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self._traced("chat", stop=stop, **kwargs)

    def _get_invocation_params(self, stop: list[str] | None = None, **kwargs: Any) -> dict[str, Any]:
        return super()._get_invocation_params(stop, **hide_salt(kwargs))

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        return super()._get_llm_string(stop, **hide_salt(kwargs))

    def _loading(self) -> dict[str, Any]:
        if self.llm is None:
            return super()._loading()
        for name, default in _LOADING_DEFAULTS.items():
            if getattr(self, name) != default:
                raise InvalidRequestError(f"{name} cannot be given beside llm, which has the model. Pass it to that.")
        if isinstance(self.llm, PagedModel):
            return self.llm._loading() | ({} if self.tokenizer is None else {"tokenizer": self.tokenizer})
        return super()._loading() | {"model": getattr(self.llm, "pipeline", self.llm)}

    def _model(self) -> LazyModel:
        if isinstance(self.llm, PagedModel) and self._loading() == self.llm._loading():
            return self.llm._model()
        return super()._model()

    def _layers(self, **call: Any) -> Layers:
        return [*(self.llm._layers() if isinstance(self.llm, PagedModel) else []), *super()._layers(**call)]

    def _chat_fields(self, call: dict[str, Any]) -> dict[str, Any]:
        return (self.llm._chat_fields({}) if isinstance(self.llm, PagedModel) else {}) | super()._chat_fields(call)

    def _lora(self, call: dict[str, Any]) -> LoRARequest | None:
        return super()._lora(call) or (self.llm._lora({}) if isinstance(self.llm, PagedModel) else None)

    def _setting(self, name: str) -> Any:
        own = super()._setting(name)
        return self.llm._setting(name) if own is None and isinstance(self.llm, PagedModel) else own

    def _is_paced(self, config: RunnableConfig) -> bool:
        return self.rate_limiter is not None or super()._is_paced(config)

    def _generate_with_cache(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        if isinstance(self.cache, KeyedCache):
            messages = with_pinned_images(self._model(), messages)
        return super()._generate_with_cache(messages, *args, **kwargs)

    async def _agenerate_with_cache(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        if isinstance(self.cache, KeyedCache) and any(map(has_images, messages)):
            messages = await run_in_executor(None, with_pinned_images, self._model(), messages)
        return await super()._agenerate_with_cache(messages, *args, **kwargs)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        request = self._request(messages, stop=stop, **kwargs)
        return self._result(request, *together.answer(self._runner(), [request]))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        await self._model().allm()
        request = self._request(messages, stop=stop, **kwargs)
        return self._result(request, *await together.aanswer(self._runner(), [request]))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        """`BaseChatModel` tells the callbacks of each chunk."""
        request, totals = for_stream(self._request(messages, stop=stop, **kwargs)), results.StreamTotals()
        with_usage = kwargs.get("stream_usage", self.stream_usage)
        with as_langchains(), closing(stream(self._model().llm(), request)) as deltas:
            for delta in deltas:
                yield from self._chunks(request, delta, totals, with_usage)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        llm = await self._model().allm()
        request, totals = for_stream(self._request(messages, stop=stop, **kwargs)), results.StreamTotals()
        with_usage = kwargs.get("stream_usage", self.stream_usage)
        with as_langchains():
            async with aclosing(astream(llm, request)) as deltas:
                async for delta in deltas:
                    for chunk in self._chunks(request, delta, totals, with_usage):
                        yield chunk

    def _request(
        self,
        messages: list[BaseMessage],
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **call: Any,
    ) -> Ask:
        for name in ("stream", "stream_usage"):  # they choose how the answer is delivered
            call.pop(name, None)
        turns = to_dicts(messages)
        if response_format not in (None, {"type": "text"}):
            if call.get("structured_outputs") is not None:
                raise InvalidRequestError("response_format and structured_outputs are both given. Give only one.")
            if (schema := structured.response_schema(response_format)) is None:
                call["structured_outputs"] = StructuredOutputsParams(json_object=True)
            else:
                call["structured_outputs"] = StructuredOutputsParams(json=schema)
                turns = with_instruction(turns, (_TOOLS_FIRST if tools else "") + describe_schema(schema))
        schemas = [structured.tool_schema(tool) for tool in tools or ()]
        choice = structured.to_tool_choice(tool_choice, schemas)
        fields, lora, patience = self._chat_fields(call), self._lora(call), self._patience(call)
        layers = self._layers(**call)
        pipeline = self._pipeline_call(layers)
        chat = Chat(
            turns,
            tools=schemas or None,
            tool_choice=choice,
            template_arguments={**self.chat_template_kwargs, **(chat_template_kwargs or {})},
            # A small model that is forced to call repeats its call until max_tokens, if it may.
            parallel_tool_calls=choice == "auto" if parallel_tool_calls is None else parallel_tool_calls,
            as_text=pipeline is not None and pipeline.adds_special_tokens,
            **fields,
        )
        return Ask(chat, self._params(layers, pipeline), lora, patience)

    def _result(self, request: Ask, output: RequestOutput) -> ChatResult:
        name, counts = self.model_name, usage(output)
        generations = []
        for answer in output.outputs:
            results.warn_if_only_reasoning(answer)
            message = replies.whole(answer, request.prompt.parallel_tool_calls, counts)
            info = results.generation_info(answer, name, request.params.logprobs)
            generations.append(ChatGeneration(message=message, generation_info=info))
        return ChatResult(generations=generations, llm_output={"model_name": name, "token_usage": counts})

    def _chunks(
        self, request: Ask, delta: RequestOutput, totals: results.StreamTotals, with_usage: bool
    ) -> Iterator[ChatGenerationChunk]:
        (answer,), counts = delta.outputs, totals.add(delta)
        for message in replies.side_chunks(answer):
            yield ChatGenerationChunk(message=message)
        info = results.generation_info(answer, self.model_name, request.params.logprobs)
        if answer.content or info:
            message = replies.chunk(answer, request.prompt.parallel_tool_calls, counts if with_usage else None)
            yield ChatGenerationChunk(message=message, generation_info=info or None)

    def _combine_llm_outputs(self, llm_outputs: list[dict[str, Any] | None], /) -> dict[str, Any]:
        usages = (output["token_usage"] for output in llm_outputs if output)  # a cache hit has none
        return {"model_name": self.model_name, "token_usage": results.total_usage(usages)}

    def _joined(self, parts: list[LLMResult]) -> LLMResult:
        return LLMResult(
            generations=[generations for part in parts for generations in part.generations],
            llm_output=self._combine_llm_outputs([part.llm_output for part in parts]),
            run=[run for part in parts for run in part.run or ()] or None,
        )


def _one_each(generate: Any, messages: list[list[BaseMessage]], run_id: Any = None, **kwargs: Any) -> list[Any]:
    """A call for each conversation. As in LangChain, a `run_id` is the first one's."""
    return [partial(generate, [each], run_id=None if i else run_id, **kwargs) for i, each in enumerate(messages)]


def _unless_it_calls(parser: Runnable[AIMessage, Any]) -> Runnable[AIMessage, Any]:
    """A call is no answer yet, and no error either."""

    def unparsed(message: AIMessage) -> dict[str, Any]:
        return {"raw": message, "parsed": None, "parsing_error": None}

    return RunnableBranch((lambda message: bool(message.tool_calls), unparsed), parser)
