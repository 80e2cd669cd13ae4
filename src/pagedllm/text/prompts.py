"""From what the user passes to token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pagedllm import vllm_names
from pagedllm.checks import is_integer, require
from pagedllm.columns import PLAIN, Columns
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.models.processors import Preprocessors
from pagedllm.text.chat.templates import Template
from pagedllm.text.chat.tools import Offer
from pagedllm.text.chat.writing import Chat, Conversation, is_conversation, write_chat
from pagedllm.text.images.settings import ImageSettings
from pagedllm.text.images.vision import Vision
from pagedllm.text.tokenizing import Written, check_unicode, require_tokenizer, tokenize

__all__ = [
    "Chat",
    "Conversation",
    "Encoded",
    "Prompt",
    "Text",
    "encode_prompt",
    "encode_text",
    "is_conversation",
    "is_token_list",
    "require_tokenizer",
    "write",
]

_PROMPT_KEYS = {"prompt", "multi_modal_data", "mm_processor_kwargs"}
TEXT_ONLY = Vision(Preprocessors(None), ImageSettings())


@dataclass(frozen=True)
class Text:
    """A prompt from a framework. With `as_turn` it is a user's turn, unless it is already templated."""

    text: str
    as_turn: bool = True
    plain: Sequence[int] = ()  # in text that is sent as it is, the sorted places that no control token may cover
    chat: Mapping[str, Any] = field(default_factory=dict)  # the other fields of its `Chat`, if it becomes a turn


Prompt = str | list[int] | Mapping[str, Any] | Chat | Text


class Encoded(NamedTuple):
    text: str | None
    tokens: list[int]
    offer: Offer | None = None
    form: Any = None  # that of the reply
    columns: Columns = PLAIN
    inputs: Any = None  # the processor's output for a prompt with images, until the model has made columns of it
    has_added_tokens: bool = False  # whether the tokenizer was asked for its BOS and the like
    continued: str = ""  # the message that a chat leaves open


def encode_prompt(
    tokenizer: Any,
    name: str,
    prompt: Prompt,
    check: Callable[[str, str], None] | None = None,
    vision: Vision = TEXT_ONLY,
    add_special_tokens: bool | None = None,
) -> Encoded:
    """`check` is given the name and the text, before that is tokenised."""
    if is_token_list(prompt):
        return _of_tokens(name, {"prompt_token_ids": prompt})
    if isinstance(prompt, Mapping):
        prompt = vllm_names.PROMPT.sift(prompt)
        if prompt.keys() - _PROMPT_KEYS == {"prompt_token_ids"} and not _images(name, prompt.get("multi_modal_data")):
            return _of_tokens(name, prompt)
    written = write(tokenizer, name, prompt, vision)
    by_processor = vision.processor is not None and bool(written.images or written.form)
    if add_special_tokens not in (None, written.add_special_tokens) and written.text:
        if by_processor:
            raise UnsupportedError(f"The model's processor tokenises {name}, so leave out add_special_tokens.")
        written = written._replace(add_special_tokens=bool(add_special_tokens))
    if check is not None:
        check(name, written.text)
    vision.check_placeholders(name, written)
    encoded = Encoded(written.text, [], written.offer, written.form, continued=written.continued)
    # A processor may add tokens to a chat that its template has not written.
    if not by_processor:
        return encoded._replace(tokens=tokenize(tokenizer, name, written), has_added_tokens=written.add_special_tokens)
    check_unicode(name, written.text)
    inputs = vision.process(name, written)
    return encoded._replace(tokens=inputs["input_ids"][0].tolist(), inputs=inputs if written.images else None)


def is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and is_integer(prompt[0])


def _of_tokens(name: str, prompt: Mapping[str, Any]) -> Encoded:
    ids, text = prompt["prompt_token_ids"], prompt.get("prompt")
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    # One of each type, since asking about every id would take most of a batch's preparation.
    if not isinstance(ids, Sequence) or not all(map(is_integer, {type(token): token for token in ids}.values())):
        raise InvalidRequestError(f"The prompt_token_ids of {name} must be a flat list of integers.")
    require(isinstance(text, str | None), f"The text of {name}", "a string", text)
    return Encoded(text, list(map(int, ids)))


def encode_text(tokenizer: Any, name: str, text: str, plain: Sequence[int] = ()) -> list[int]:
    """With no token added. No control token may cover the places in `plain`."""
    return tokenize(tokenizer, name, Written(text, False, plain=plain))


def write(tokenizer: Any, name: str, prompt: Prompt, vision: Vision) -> Written:
    if isinstance(prompt, Chat):
        written = write_chat(tokenizer, name, prompt, vision)
        return _with_bos(tokenizer, written) if prompt.as_text and not written.images else written
    if isinstance(prompt, Text):
        return _write_text(tokenizer, name, prompt, vision)
    images, arguments = [], None
    if isinstance(prompt, Mapping) and "prompt" in prompt and prompt.keys() <= _PROMPT_KEYS:
        images, arguments = _images(name, prompt.get("multi_modal_data")), prompt.get("mm_processor_kwargs")
        vision.check_count(name, len(images))
        prompt = prompt["prompt"]
    elif isinstance(prompt, Mapping) and "multi_modal_data" in prompt:
        raise InvalidRequestError(
            f"{name} is a dict of {', '.join(map(str, prompt))}, but images go with text: "
            '{"prompt": ..., "multi_modal_data": ...}.'
        )
    if not isinstance(prompt, str):
        kind = (
            f"a dict of {', '.join(map(str, prompt))}" if isinstance(prompt, Mapping) else f"a {type(prompt).__name__}"
        )
        raise InvalidRequestError(f'{name} must be a string or {{"prompt_token_ids": [...]}}, but is {kind}.')
    # Empty even where the tokenizer would add a BOS, so that every model treats it alike.
    return Written(prompt, bool(prompt), images=images, processor_arguments=arguments)


def _images(name: str, data: Any) -> list[Any]:
    if not isinstance(data, Mapping | None):
        raise InvalidRequestError(f'The multi_modal_data of {name} must be a dict like {{"image": ...}}.')
    for kind in (data or {}).keys() - {"image"}:
        raise UnsupportedError(f'The multi_modal_data of {name} has {kind!r}, but LLM takes only "image".')
    images = (data or {}).get("image")
    several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4  # a stack of arrays
    return [] if images is None else list(images) if several else [images]


def _write_text(tokenizer: Any, name: str, prompt: Text, vision: Vision) -> Written:
    text = prompt.text
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, but is a {type(text).__name__}.")
    if prompt.as_turn and tokenizer.chat_template is not None and not Template(tokenizer, {}).wrote(text):
        return write_chat(tokenizer, name, Chat([{"role": "user", "content": text}], **prompt.chat), vision)
    return _with_bos(tokenizer, Written(text, False, plain=prompt.plain))


def _with_bos(tokenizer: Any, written: Written) -> Written:
    """With the tokens that the tokenizer adds, unless it starts with the BOS already."""
    text, bos = written.text, tokenizer.bos_token
    start = len(text) - len(text.lstrip())
    has_bos = bos is not None and text.startswith(bos, start) and start not in written.plain
    return written._replace(add_special_tokens=bool(text) and not has_bos)
