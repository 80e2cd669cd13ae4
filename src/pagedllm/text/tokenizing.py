"""A prompt once it is written out, and its tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pagedllm.errors import InvalidRequestError
from pagedllm.text.chat.control_tokens import control_tokens
from pagedllm.text.chat.shield import Shield
from pagedllm.text.chat.templates import Template
from pagedllm.text.chat.tools import Offer


class Written(NamedTuple):
    text: str
    add_special_tokens: bool
    offer: Offer | None = None
    form: Any = None
    plain: Sequence[int] = ()
    template: Template | None = None  # which says what the control tokens are; by default, the tokenizer's
    shield: Shield | None = None  # which found `plain`
    images: Sequence[Any] = ()  # as they were given, in the order of their placeholders
    processor_arguments: Any = None
    continued: str = ""  # the message that a chat leaves open


def require_tokenizer(tokenizer: Any, user: str) -> Any:
    if tokenizer is None:
        raise InvalidRequestError(f"{user} needs a tokenizer, and the model names none. Pass tokenizer= to LLM.")
    return tokenizer


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not valid Unicode: {error}.") from None


def tokenize(tokenizer: Any, name: str, written: Written) -> list[int]:
    text, add_special_tokens = written.text, written.add_special_tokens
    check_unicode(name, text)
    while True:
        # Not verbose: the tokenizer's warning about length would come before our error.
        encoded = require_tokenizer(tokenizer, name)(text, add_special_tokens=add_special_tokens, verbose=False)
        # Truncation and padding are settings of the tokenizer, which another thread may just have switched on.
        if not encoded.encodings[0].overflowing and all(encoded.encodings[0].attention_mask):
            break
    if not written.plain:
        return encoded["input_ids"]
    controls = control_tokens(written.template or Template(tokenizer, {}))
    return controls.as_text(text, encoded.encodings[0], written.plain)
