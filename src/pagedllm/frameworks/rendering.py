"""What the model would be given for a prompt, for the classes that must know before they send it."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from pagedllm.text.chat.control_tokens import control_tokens
from pagedllm.text.chat.shield import Shield
from pagedllm.text.chat.templates import Template
from pagedllm.text.prompts import Text


def is_templated(tokenizer: Any, text: str, arguments: Mapping[str, Any]) -> bool:
    return Template(tokenizer, arguments).wrote(text)


def in_own_format(
    tokenizer: Any, write: Callable[[Sequence[str]], str], texts: Sequence[str], replies: Container[int] = ()
) -> Text:
    """What the operator's `write` makes of `texts`, in which only its own control tokens count.

    `replies` are the places of the texts that the model wrote.
    """
    controls = control_tokens(Template(tokenizer, {}))
    if not any(map(controls.is_spelled_in, texts)):  # then `write` need not see any marks
        return Text(write(texts), as_turn=False)
    shield = Shield(controls, list(texts))
    covered = [shield.cover_reply(text) if place in replies else shield.cover(text) for place, text in enumerate(texts)]
    text, plain = shield.uncover(write(covered))
    return Text(text, as_turn=False, plain=plain)
