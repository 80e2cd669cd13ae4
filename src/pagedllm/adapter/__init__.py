"""What the LangChain and LlamaIndex classes share. It ships in one wheel with them, and is not public."""

from pagedllm.adapter.decoding import DECODING_NAMES, check_decoding
from pagedllm.adapter.lazy_model import DEFAULT_MODEL, OPTION_NAMES, LazyModel, usage
from pagedllm.adapter.parts import as_content
from pagedllm.adapter.salt import hide_salt
from pagedllm.text.content import image_of, is_image
from pagedllm.text.grammar import describe_schema
from pagedllm.text.prompts import Chat, Text
from pagedllm.text.schema_limits import check_schema
from pagedllm.text.schemas.classes import class_schema, is_record

__all__ = [
    "DECODING_NAMES",
    "DEFAULT_MODEL",
    "OPTION_NAMES",
    "Chat",
    "LazyModel",
    "Text",
    "as_content",
    "check_decoding",
    "check_schema",
    "class_schema",
    "describe_schema",
    "hide_salt",
    "image_of",
    "is_image",
    "is_record",
    "usage",
]
