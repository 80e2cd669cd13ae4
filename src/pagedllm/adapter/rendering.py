"""What the model would be given for a prompt, for adapters that must know before they send it."""

from collections.abc import Mapping
from typing import Any

from pagedllm.text.prompts import Chat, Encoded, Text, encode_prompt
from pagedllm.text.templates import Template


def render(tokenizer: Any, prompt: Chat | Text) -> Encoded:
    return encode_prompt(tokenizer, "the prompt", prompt)


def is_templated(tokenizer: Any, text: str, arguments: Mapping[str, Any]) -> bool:
    return Template(tokenizer, arguments).wrote(text)


def shows_system(tokenizer: Any, arguments: Mapping[str, Any]) -> bool:
    """Some templates reject a system message, and some leave it out."""
    return Template(tokenizer, arguments).shows_system()
