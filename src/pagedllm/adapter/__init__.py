"""What the LangChain and LlamaIndex classes share. It ships in one wheel with them, and is not public."""

from pagedllm.adapter.decoding import DECODING_NAMES, check_decoding
from pagedllm.adapter.lazy_model import DEFAULT_MODEL, OPTION_NAMES, LazyModel, usage
from pagedllm.adapter.parts import as_content
from pagedllm.adapter.pipelines import PIPELINE_NAMES, TEXT_NAMES, PipelineCall
from pagedllm.adapter.running import CallTimeoutError, Patience, Request, agenerate, astream, generate, stream
from pagedllm.adapter.secrets import hide_salt, hide_token, reveal_token
from pagedllm.errors import TooLongError
from pagedllm.text.content import image_of, is_image
from pagedllm.text.grammar import describe_schema
from pagedllm.text.prompts import Chat, Text
from pagedllm.text.schema_limits import check_schema
from pagedllm.text.schemas.classes import class_schema, is_record

__all__ = [
    "DECODING_NAMES",
    "DEFAULT_MODEL",
    "OPTION_NAMES",
    "PIPELINE_NAMES",
    "TEXT_NAMES",
    "CallTimeoutError",
    "Chat",
    "LazyModel",
    "Patience",
    "PipelineCall",
    "Request",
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
