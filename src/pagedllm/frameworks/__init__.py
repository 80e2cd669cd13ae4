"""What the LangChain and LlamaIndex classes share. It ships in one wheel with them, and is not public."""

from pagedllm.errors import TooLongError
from pagedllm.frameworks.decoding import DECODING_NAMES, check_decoding
from pagedllm.frameworks.lazy_model import DEFAULT_MODEL, OPTION_NAMES, LazyModel, usage
from pagedllm.frameworks.parts import as_content
from pagedllm.frameworks.pipelines import PIPELINE_NAMES, TEXT_NAMES, PipelineCall
from pagedllm.frameworks.running import Ask, CallTimeoutError, Patience, agenerate, astream, generate, stream
from pagedllm.frameworks.secrets import hide_salt, hide_token, reveal_token
from pagedllm.text.chat.content import image_of, is_image
from pagedllm.text.grammars.grammar import describe_schema
from pagedllm.text.grammars.schema_limits import check_schema
from pagedllm.text.prompts import Chat, Text
from pagedllm.text.schemas.classes import class_schema, is_record

__all__ = [
    "DECODING_NAMES",
    "DEFAULT_MODEL",
    "OPTION_NAMES",
    "PIPELINE_NAMES",
    "TEXT_NAMES",
    "Ask",
    "CallTimeoutError",
    "Chat",
    "LazyModel",
    "Patience",
    "PipelineCall",
    "Text",
    "TooLongError",
    "agenerate",
    "as_content",
    "astream",
    "check_decoding",
    "check_schema",
    "class_schema",
    "describe_schema",
    "generate",
    "hide_salt",
    "hide_token",
    "image_of",
    "is_image",
    "is_record",
    "reveal_token",
    "stream",
    "usage",
]
