"""Asking for a Pydantic class as constrained JSON, parsing the answer, and telling LlamaIndex's handlers."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, CompletionResponse, MessageRole, TextBlock
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.events.llm import (
    LLMStructuredPredictEndEvent,
    LLMStructuredPredictInProgressEvent,
    LLMStructuredPredictStartEvent,
)
from llama_index.core.program.utils import create_flexible_model
from llama_index.core.prompts import BasePromptTemplate
from pydantic import BaseModel
from pydantic_core import from_json

from llama_index.llms.pagedllm.messages import has_images
from llama_index.llms.pagedllm.prompts import PromptFormat
from pagedllm import PagedLLMError, StructuredOutputsParams
from pagedllm.frameworks import class_schema, describe_schema

Response = ChatResponse | CompletionResponse
Output = TypeVar("Output")

_dispatcher = get_dispatcher(__name__)


def report_start(output_cls: type[BaseModel], prompt: BasePromptTemplate, prompt_args: dict[str, Any]) -> None:
    _dispatcher.event(LLMStructuredPredictStartEvent(output_cls=output_cls, template=prompt, template_args=prompt_args))


def report_progress(output: Output) -> Output:
    _dispatcher.event(LLMStructuredPredictInProgressEvent(output=output))
    return output


def report_end(output: Output) -> Output:
    _dispatcher.event(LLMStructuredPredictEndEvent(output=output))
    return output


def ask(
    output_cls: type[BaseModel], plain: list[ChatMessage], form: PromptFormat, room: int
) -> tuple[str | list[ChatMessage], StructuredOutputsParams]:
    """The text or messages to send, with the schema in them if that fits in `room` tokens, and the constraint."""
    schema = class_schema(output_cls)
    as_text = not form.takes_messages and [message.role for message in plain] == [MessageRole.USER]
    as_text = as_text and not has_images(plain[0])

    def length(messages: list[ChatMessage]) -> int:
        return form.length(form.text(messages[0].content or "", False) if as_text else form.chat(messages))

    # A query engine with output_cls may fill the window without leaving room for the schema.
    messages = _with_instruction(plain, describe_schema(schema))
    if length(messages) > room and length(plain) <= room:
        messages = plain
        warnings.warn(
            f"The prompt leaves no room to show the model the schema of {output_cls.__name__}. The answer still "
            "follows it. In a query engine, use llm=llm.as_structured_llm(...) in place of output_cls.",
            stacklevel=2,
        )
    return (messages[0].content or "") if as_text else messages, StructuredOutputsParams(json=schema)


def _with_instruction(messages: Sequence[ChatMessage], instruction: str) -> list[ChatMessage]:
    """Before the user's text: after it, a small model fills the fields with words from the schema."""
    if not messages or messages[-1].role != MessageRole.USER:
        return [*messages, ChatMessage(role=MessageRole.USER, content=instruction)]
    blocks = [TextBlock(text=f"{instruction}\n"), *messages[-1].blocks]
    return [*messages[:-1], messages[-1].model_copy(update={"blocks": blocks})]


def parse(output_cls: type[BaseModel], response: Response) -> Any:
    raw: Any = response.raw
    if raw["finish_reason"] == "length":
        # Not a ValueError, which a query engine would log before answering "Empty Response".
        raise PagedLLMError(
            f"The {output_cls.__name__} was unfinished after {raw['usage']['completion_tokens']:,} tokens. "
            "Raise max_new_tokens, or give its strings and lists a max_length."
        )
    return output_cls.model_validate_json(_text(response))


def partial_parser(output_cls: type[BaseModel]) -> Callable[[Response], Any]:
    """For a stream: objects whose fields fill in, and at the end an instance of the class."""
    flexible = create_flexible_model(output_cls)

    def parse_so_far(response: Response) -> Any:
        raw: Any = response.raw
        if raw["finish_reason"] is not None:
            return parse(output_cls, response)
        try:
            return flexible.model_validate(from_json(_text(response), allow_partial="trailing-strings"))
        except ValueError:  # no object has begun
            return flexible()

    return parse_so_far


def _text(response: Response) -> str:
    return response.text if isinstance(response, CompletionResponse) else response.message.content or ""
