"""The `PagedLLM` class."""

import warnings
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
)
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.prompts import BasePromptTemplate, ChatPromptTemplate, PromptTemplate
from llama_index.core.tools import BaseTool
from llama_index.core.types import PydanticProgramMode
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, field_serializer

from llama_index.llms.pagedllm import arguments, counting, structured
from llama_index.llms.pagedllm import messages as converting
from llama_index.llms.pagedllm.prompts import CHAT_ARGUMENTS, PromptFormat
from llama_index.llms.pagedllm.responses import Answer
from llama_index.llms.pagedllm.salt import hiding_salt
from llama_index.llms.pagedllm.streams import aeach, areported, each, reported
from pagedllm import InvalidRequestError, LoRARequest, PagedLLMError, SamplingParams, Stats, UnsupportedError
from pagedllm.frameworks import Ask, Chat, LazyModel, Patience, Text, agenerate, astream, generate, stream

Model = TypeVar("Model", bound=BaseModel)
CallSettings = dict[str, Any] | None

_CHAT_FIELDS = ("enable_thinking", "trust_control_tokens")  # which a completion takes too, since it becomes a turn
_LENGTHS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_length")
_OF_THE_REQUEST = ("lora_request", "timeout", "max_retries")


@hiding_salt
class PagedLLM(FunctionCallingLLM):
    """A local transformers model whose concurrent calls share one batch. It loads on first use.

    Args:
        model: A hub id, a folder, a loaded model or a `pagedllm.LLM`. By default, a small instruct model.
        tokenizer: A tokenizer, or its hub id or folder. By default, the model's own.
        **kwargs: The fields, decoding settings, engine options, and the arguments of `HuggingFaceLLM` and `Vllm`.
    """

    context_window: int | None = Field(None, gt=0, description="Has LlamaIndex fill less than the model's window.")
    max_new_tokens: int | None = Field(None, gt=0, description="The most tokens in an answer.")
    generate_kwargs: dict[str, Any] = Field(default_factory=dict, description="The other decoding settings.")
    cache_salt: SecretStr | None = Field(None, repr=False, description="Keeps a tenant's cached prefixes its own.")
    lora_request: LoRARequest | None = Field(None, description="The adapter to run with, unless a call names another.")
    apply_chat_template: bool = Field(True, description="Whether prompts go through the tokenizer's chat template.")
    template_text: bool = Field(True, description="Whether a string becomes a user's turn. If not, it is sent raw.")
    stock_text: bool = Field(False, description="Whether an answer to raw text begins and ends as in transformers.")
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, description="Variables for that template.")
    enable_thinking: bool | None = Field(None, description="Whether the model reasons first, where it can choose.")
    trust_control_tokens: bool = Field(False, description="Whether a control token spelled in a message counts as one.")
    is_chat_model: bool | None = Field(None, description="Whether LlamaIndex sends its prompts as messages.")
    set_global_tokenizer: bool = Field(True, description="Whether to replace LlamaIndex's default tokenizer.")
    timeout: float | None = Field(None, description="Seconds after which a request is cancelled.")
    max_retries: int | None = Field(None, description="Further attempts after a timeout or an EngineError.")

    # How the model is loaded, kept so that `from_dict` can load it again.
    model_name: str = Field(frozen=True)
    tokenizer_name: str | None = Field(frozen=True)
    tokenizer_kwargs: dict[str, Any] = Field(frozen=True, repr=False)
    dtype: str = Field(frozen=True)
    trust_remote_code: bool = Field(frozen=True)
    model_kwargs: dict[str, Any] = Field(frozen=True, repr=False)
    vllm_kwargs: dict[str, Any] = Field(frozen=True)

    _model: LazyModel = PrivateAttr()
    _uncounted: tuple[object, int] = PrivateAttr((None, 0))  # a format's key, and its `uncounted_tokens`

    def __init__(self, model: Any = None, tokenizer: Any = None, **kwargs: Any) -> None:
        lazy, fields = arguments.parse(model, tokenizer, kwargs, type(self).model_fields)
        super().__init__(**fields)
        self._model = lazy
        if self.set_global_tokenizer:
            counting.offer(lazy)

    # LlamaIndex's versions strip the live object of what they cannot pickle, and rebuild it from its name alone.
    __getstate__ = BaseModel.__getstate__
    __setstate__ = BaseModel.__setstate__

    @field_serializer("cache_salt", when_used="unless-none")
    def _masked(self, salt: SecretStr) -> str:
        """`from_dict` refuses the mask, where it would go on in silence without a salt that was left out."""
        return str(SecretStr("salt"))

    @field_serializer("model_kwargs", "tokenizer_kwargs")
    def _without_token(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name != "token"}

    @classmethod
    def class_name(cls) -> str:
        return "PagedLLM"

    @property
    def metadata(self) -> LLMMetadata:
        """Reading it loads the model. The window is less the tokens that LlamaIndex does not know it must count."""
        form = self._format()
        if self.set_global_tokenizer and (counter := counting.offer(self._model)):
            counter.add(form.tokenizer)
        if (self.context_window or 0) > self._model.context_window:
            warnings.warn(
                f"context_window is {self.context_window:,}, but the model's is {self._model.context_window:,}. "
                "The model's is used.",
                stacklevel=2,
            )
        # A query engine reads this three times for each query, and measuring takes milliseconds.
        key, (measured, uncounted) = form.key, self._uncounted
        if key is None or key != measured:
            uncounted = form.uncounted_tokens(self._model.encode)
            self._uncounted = (key, uncounted)
        return LLMMetadata(
            context_window=self._window() - uncounted,
            num_output=self.max_new_tokens or self._params({}).max_tokens or self._most_by_default(),
            is_chat_model=form.takes_messages,
            is_function_calling_model=form.templates_chats,
            model_name=self.model_name,
        )

    def to_payload(self) -> dict[str, Any]:
        """What callbacks are told. The inherited one reads `metadata`, and would load the model on the event loop."""
        return {"class_name": self.class_name(), "model_name": self.model_name}

    def stats(self) -> Stats:
        """The state and counters of the model's engine. All are zero until a named model has loaded."""
        return self._model.stats()

    def close(self) -> None:
        """Fail this object's calls in progress and free its memory. A later call loads the model again."""
        self._model.close()

    # Text and chat

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        request, answer = self._text_request(prompt, formatted, kwargs)
        return answer.completion(generate(self._model.llm(), [request])[0])

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        request, answer = self._chat_request(messages, kwargs)
        return answer.chat(generate(self._model.llm(), [request])[0])

    @reported(llm_completion_callback())
    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseGen:
        request, answer = self._text_request(prompt, formatted, kwargs, streams=True)
        return each(answer.completion, stream(self._model.llm(), request))

    @reported(llm_chat_callback())
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        request, answer = self._chat_request(messages, kwargs, streams=True)
        return each(answer.chat, stream(self._model.llm(), request))

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        llm = await self._model.allm()
        request, answer = self._text_request(prompt, formatted, kwargs)
        return answer.completion((await agenerate(llm, [request]))[0])

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        llm = await self._model.allm()
        request, answer = self._chat_request(messages, kwargs)
        return answer.chat((await agenerate(llm, [request]))[0])

    @areported(llm_completion_callback())
    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseAsyncGen:
        llm = await self._model.allm()
        request, answer = self._text_request(prompt, formatted, kwargs, streams=True)
        return aeach(answer.completion, astream(llm, request))

    @areported(llm_chat_callback())
    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseAsyncGen:
        llm = await self._model.allm()
        request, answer = self._chat_request(messages, kwargs, streams=True)
        return aeach(answer.chat, astream(llm, request))

    # Prompt templates, which is how query engines call

    def predict(self, prompt: BasePromptTemplate, **prompt_args: Any) -> str:
        """The answer to `prompt`, filled in with `prompt_args`."""
        with _unswallowed():
            return super().predict(prompt, **prompt_args)

    def stream(self, prompt: BasePromptTemplate, **prompt_args: Any) -> Generator[str]:
        """`predict`, yielding the answer's text as it comes."""
        with _unswallowed():
            return super().stream(prompt, **prompt_args)

    async def apredict(self, prompt: BasePromptTemplate, **prompt_args: Any) -> str:
        """`predict` for asyncio."""
        await self._model.allm()
        with _unswallowed():
            return await super().apredict(prompt, **prompt_args)

    async def astream(self, prompt: BasePromptTemplate, **prompt_args: Any) -> AsyncGenerator[str]:
        """`stream` for asyncio."""
        await self._model.allm()
        with _unswallowed():
            return await super().astream(prompt, **prompt_args)

    def _get_messages(self, prompt: BasePromptTemplate, **prompt_args: Any) -> list[ChatMessage]:
        return super()._get_messages(prompt, **_as_counted(prompt_args))

    def _get_prompt(self, prompt: BasePromptTemplate, **prompt_args: Any) -> str:
        form = self._format()
        if isinstance(prompt, ChatPromptTemplate) and form.templates_chats:
            return form.written(form.chat(self._get_messages(prompt, **prompt_args)))
        if isinstance(prompt, ChatPromptTemplate) and any(map(converting.has_images, prompt.message_templates)):
            form.chat(prompt.message_templates)  # which refuses them, where LlamaIndex would leave them out
        return form.filled(partial(super()._get_prompt, prompt), {**prompt.kwargs, **_as_counted(prompt_args)})

    def _extend_messages(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        form = self._format()
        return super()._extend_messages(messages) if form.is_migrated else form.with_system_prompt(messages)

    # Structured output

    def structured_predict(
        self, output_cls: type[Model], prompt: PromptTemplate, llm_kwargs: CallSettings = None, **prompt_args: Any
    ) -> Model:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return super().structured_predict(output_cls, prompt, llm_kwargs, **prompt_args)
        with _unswallowed():
            asked, settings = self._begin_structured(output_cls, prompt, llm_kwargs, prompt_args)
            response = self.complete(asked, **settings) if isinstance(asked, str) else self.chat(asked, **settings)
        return structured.report_end(structured.parse(output_cls, response))

    async def astructured_predict(
        self, output_cls: type[Model], prompt: PromptTemplate, llm_kwargs: CallSettings = None, **prompt_args: Any
    ) -> Model:
        await self._model.allm()
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return await super().astructured_predict(output_cls, prompt, llm_kwargs, **prompt_args)
        with _unswallowed():
            asked, settings = self._begin_structured(output_cls, prompt, llm_kwargs, prompt_args)
            call: Any = self.acomplete if isinstance(asked, str) else self.achat
            response = await call(asked, **settings)
        return structured.report_end(structured.parse(output_cls, response))

    def stream_structured_predict(
        self, output_cls: type[Model], prompt: PromptTemplate, llm_kwargs: CallSettings = None, **prompt_args: Any
    ) -> Generator[Any]:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            yield from super().stream_structured_predict(output_cls, prompt, llm_kwargs, **prompt_args)
            return
        with _unswallowed():
            asked, settings = self._begin_structured(output_cls, prompt, llm_kwargs, prompt_args)
            call: Any = self.stream_complete if isinstance(asked, str) else self.stream_chat
            with closing(each(structured.partial_parser(output_cls), call(asked, **settings))) as results:
                for result in results:
                    yield structured.report_progress(result)
        structured.report_end(result)

    async def astream_structured_predict(
        self, output_cls: type[Model], prompt: PromptTemplate, llm_kwargs: CallSettings = None, **prompt_args: Any
    ) -> AsyncGenerator[Any]:
        await self._model.allm()
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return await super().astream_structured_predict(output_cls, prompt, llm_kwargs, **prompt_args)

        async def objects() -> AsyncGenerator[Any]:
            with _unswallowed():
                asked, settings = self._begin_structured(output_cls, prompt, llm_kwargs, prompt_args)
                call: Any = self.astream_complete if isinstance(asked, str) else self.astream_chat
                responses = await call(asked, **settings)
                async with aclosing(aeach(structured.partial_parser(output_cls), responses)) as results:
                    async for result in results:
                        yield structured.report_progress(result)
            structured.report_end(result)

        return objects()

    def _begin_structured(
        self, output_cls: type[Model], prompt: BasePromptTemplate, llm_kwargs: CallSettings, prompt_args: dict[str, Any]
    ) -> tuple[str | list[ChatMessage], dict[str, Any]]:
        """The text or messages to send, and the settings that hold the answer to the class."""
        structured.report_start(output_cls, prompt, prompt_args)
        form, settings = self._format(), dict(llm_kwargs or {})
        if settings.get("structured_outputs") is not None:
            raise InvalidRequestError(f"{output_cls.__name__} is the structure, so structured_outputs cannot be given.")
        messages = prompt.format_messages(llm=self, **prompt_args)
        converting.check_blocks(messages)
        if form.is_migrated and form.takes_messages:  # as LlamaIndex's own program does
            messages = self._extend_messages(messages)
        decoding = {name: value for name, value in settings.items() if name not in (*CHAT_ARGUMENTS, *_OF_THE_REQUEST)}
        room = self._model.context_window - (self._params(decoding).max_tokens or 0)
        asked, settings["structured_outputs"] = structured.ask(output_cls, messages, form, room)
        return asked, settings

    # Tools

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        messages = list(chat_history or ())
        if user_msg is not None:
            messages.append(ChatMessage(content=user_msg) if isinstance(user_msg, str) else user_msg)
        return {
            "messages": messages,
            "tools": [converting.tool_schema(tool) for tool in tools],
            "tool_choice": converting.tool_choice(tool_choice, tool_required),
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        selections = converting.selections(response.message)
        if not selections and (invalid := response.message.additional_kwargs.get("invalid_tool_calls")):
            # An agent takes a reply without calls for the final answer, and a query engine skips a ValueError.
            raise PagedLLMError(f"The model's tool call {invalid[0]['text']!r} cannot be read: {invalid[0]['error']}")
        if error_on_no_tool_call and not selections:
            raise ValueError("The model called no tool. Pass tool_required=True to make it call one.")
        return selections

    # From a call to a request

    def _format(self) -> PromptFormat:
        tokenizer = self._model.llm().get_tokenizer()
        return PromptFormat(self, tokenizer, self.apply_chat_template, self.chat_template_kwargs, self.is_chat_model)

    def _window(self) -> int:
        return min(self.context_window or self._model.context_window, self._model.context_window)

    def _params(self, settings: dict[str, Any]) -> SamplingParams:
        own = self.generate_kwargs
        if self.stock_text and "temperature" in own and own.get("do_sample") is None:
            own = own | {"do_sample": self._model.samples}  # to HuggingFaceLLM, a temperature is no request to sample
        layers = (own, {"max_tokens": self.max_new_tokens, "cache_salt": self.cache_salt}, settings)
        arguments.check_one_answer(settings)
        params = self._model.params(*layers)
        piped = self._model.is_pipeline and self.stock_text  # a migrated pipeline has a length of its own
        if not (piped or any(layer.get(name) for layer in layers for name in _LENGTHS)):
            params.max_tokens = params.max_tokens and min(params.max_tokens, self._most_by_default())
        return params

    def _most_by_default(self) -> int:
        """Refining needs room for a chunk, the answer so far and the new answer, and LlamaIndex pads by 500."""
        return max(1, self._window() // 4)

    def _request(self, prompt: Chat | Text, settings: dict[str, Any]) -> Ask:
        given = {name: settings.pop(name, None) for name in _OF_THE_REQUEST}
        lora, timeout, retries = (getattr(self, name) if value is None else value for name, value in given.items())
        return Ask(prompt, self._params(settings), lora, Patience(timeout, retries))

    def _text_request(
        self, prompt: str, formatted: bool, settings: dict[str, Any], streams: bool = False
    ) -> tuple[Ask, Answer]:
        own = {name: value for name in _CHAT_FIELDS if (value := settings.pop(name, None)) is not None}
        form = (self.model_copy(update=own) if own else self)._format()
        request = self._request(form.text(prompt, formatted, streams), settings)
        tokenizer = self._as_stock(request, settings)
        return request, Answer(self.model_name, request.params.max_tokens, streams, tokenizer=tokenizer)

    def _chat_request(
        self, messages: Sequence[ChatMessage], settings: dict[str, Any], streams: bool = False
    ) -> tuple[Ask, Answer]:
        tools = {name: value for name in CHAT_ARGUMENTS if (value := settings.pop(name, None)) is not None}
        request = self._request(self._format().chat(messages, **tools), settings)
        several_calls = tools.get("parallel_tool_calls", True)
        tokenizer = self._as_stock(request, settings)
        return request, Answer(self.model_name, request.params.max_tokens, streams, several_calls, tokenizer)

    def _as_stock(self, request: Ask, settings: dict[str, Any]) -> Any:
        """If `stock_text` applies, give raw text stock's ends, and return the tokenizer that decodes answers."""
        if not self.stock_text or request.params.structured_outputs is not None:
            return None
        if isinstance(request.prompt, Text):
            self._model.end_as_stock(request.params, self.generate_kwargs, settings)
        return self._model.llm().get_tokenizer()


def _as_counted(prompt_args: dict[str, Any]) -> dict[str, Any]:
    """`simple_summarize` counts its context and then passes it in a list, whose escapes can overflow the window."""
    match prompt_args.get("context_str"):
        case [str(context)]:
            return prompt_args | {"context_str": context}
    return prompt_args


@contextmanager
def _unswallowed() -> Iterator[None]:
    """After a `ValueError`, a query engine skips the chunk and answers from the rest, or with "Empty Response"."""
    try:
        yield
    except InvalidRequestError as error:
        raise UnsupportedError(str(error)) from error
