"""A framework's blocks as a message's content."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any


def as_content(parts: Sequence[str | dict[str, Any]]) -> str | list[dict[str, Any]]:
    """`parts` are texts and image parts. Texts that follow each other are lines of one, with or without images."""
    content: list[Any] = []
    run: Any
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        content += [{"type": "text", "text": "\n".join(alike)}] if is_text else alike
    return content if any(part["type"] != "text" for part in content) else "".join(part["text"] for part in content)
