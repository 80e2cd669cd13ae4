"""A message's content as a list of parts, and as the one string that stands for it until the template is reached.

All the code that fits messages to a template works on strings. So each part begins with a marker that no user can know.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from pagedllm.errors import InvalidRequestError
from pagedllm.text.sizes import check_count

_SECRET = secrets.token_hex(16)
_MARKER = re.compile(rf"{_SECRET}(\d*);")  # with an image's number, or without one before a text
_MOST_PARTS = 1_000_000
_IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path", "base64")

Messages = Sequence[Mapping[str, Any]]


def take_images(name: str, messages: Messages) -> tuple[Messages, list[Any]]:
    """The messages, in whose parts each text is a string and each image its number; and the images."""
    lists = [content for message in messages if isinstance(content := message.get("content"), list | tuple)]
    check_count(name, sum(map(len, lists)), "parts", _MOST_PARTS)
    for message in messages:  # a template would print it, or loop over its keys
        if isinstance(alone := message.get("content"), Mapping) and alone.get("type") in _IMAGE_TYPES:
            raise InvalidRequestError(f"{name} has a message whose content is an image part. Put that in a list.")
    images: list[Any] = []

    def taken(part: Any) -> str | int:
        if isinstance(part, str):
            return part
        if is_image(part):
            images.append(image_of(name, part))
            return len(images) - 1
        if isinstance(part, Mapping) and isinstance(part.get("text"), str) and part.get("type") not in _OTHER_MEDIA:
            return part["text"]
        raise InvalidRequestError(
            f'{name} has content that is not text or an image. Each part must be like {{"type": "text", "text": ...}} '
            'or {"type": "image", "image": ...}.'
        )

    return [
        {**message, "content": list(map(taken, parts))}
        if isinstance(parts := message.get("content"), list | tuple)
        else message
        for message in messages
    ], images


def is_image(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    # A table gives each part the keys that any has, as nulls.
    kind = part.get("type")
    return any(part.get(key) is not None for key in _IMAGE_KEYS[:3]) if kind is None else kind in _IMAGE_TYPES


def image_of(name: str, part: Mapping[str, Any]) -> Any:
    """What a part in OpenAI's, vLLM's or transformers' form holds. Nothing is opened."""
    keys = [key for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(keys) != 1:
        raise InvalidRequestError(f"An image part of {name} must have exactly one of {', '.join(_IMAGE_KEYS)}.")
    source = part[keys[0]]
    if keys == ["image_url"] and isinstance(source, Mapping):
        return source.get("url")
    is_bare = keys == ["base64"] and isinstance(source, str) and not source.startswith("data:")
    return f"data:;base64,{source}" if is_bare else source


def as_string(message: Mapping[str, Any], keeps_parts: bool) -> Mapping[str, Any]:
    """For a message from `take_images`. Without `keeps_parts` texts are joined: most templates would print a list."""
    parts = message.get("content", "")
    if parts is None:  # a template would print the word
        return {**message, "content": ""}
    if not isinstance(parts, list):
        return message
    if all(isinstance(part, str) for part in parts) and (len(parts) < 2 or not keeps_parts):
        return {**message, "content": "\n".join(filter(None, parts))}
    marked = (f"{_SECRET};{part}" if isinstance(part, str) else f"{_SECRET}{part};" for part in parts)
    return {**message, "content": "".join(marked)}


def with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The reverse of `as_string`. An image's part holds nothing, so no template has anything to open."""
    if not isinstance(text := message.get("content"), str) or _SECRET not in text:
        return message
    first, *rest = _MARKER.split(text)
    parts = [{"type": "text", "text": first}] if first else []
    for number, piece in zip(rest[::2], rest[1::2], strict=True):
        parts += [{"type": "image"}] if number else []
        parts += [{"type": "text", "text": piece}] if piece or not number else []
    return {**message, "content": parts}


def image_numbers(messages: Messages) -> list[int]:
    """In the order that the messages have now."""
    texts = (text for message in messages if isinstance(text := message.get("content"), str))
    return [int(number) for text in texts for number in _MARKER.findall(text) if number]


def texts_of(content: str) -> list[str]:
    return [piece for piece in _MARKER.split(content)[::2] if piece]
