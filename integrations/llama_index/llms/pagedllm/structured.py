"""From constrained JSON to Pydantic objects."""

from collections.abc import Callable, Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, CompletionResponse, MessageRole, TextBlock
from llama_index.core.program.utils import create_flexible_model
from pydantic import BaseModel
from pydantic_core import from_json

from pagedllm import PagedLLMError

Response = ChatResponse | CompletionResponse


def with_instruction(messages: Sequence[ChatMessage], instruction: str) -> list[ChatMessage]:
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
