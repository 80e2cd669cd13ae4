"""Telling one prompt from several, and a conversation from a prompt, in what a call of `LLM` is given."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from pagedllm.engine.requests.limits import MOST_WAITING, check_queue
from pagedllm.errors import InvalidRequestError
from pagedllm.text.chats import Chat, is_conversation
from pagedllm.text.scoring import is_one


def prompts(given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return _listed(given) if several else [given]


def pairs(contexts: Any, continuations: Any) -> tuple[list[Any], list[Any]]:
    """A context for each continuation, and the continuations."""
    scored = [continuations] if is_one(continuations) else _listed(continuations)
    given: list[Any] = [contexts] * len(scored) if is_one(contexts) else _listed(contexts)
    if len(given) != len(scored):
        raise InvalidRequestError(
            f"There are {len(given)} contexts but {len(scored)} continuations. Give one context, or one each."
        )
    return [Chat(each) if is_conversation(each) else each for each in given], scored


def chats(messages: Any, settings: Chat) -> list[Chat]:
    several = isinstance(messages, Iterable) and not (isinstance(messages, str | Mapping) or is_conversation(messages))
    return [replace(settings, messages=each) for each in (_listed(messages) if several else [messages])]


def _listed(prompts: Iterable[Any]) -> list[Any]:
    """A generator may have no end."""
    listed = list(islice(prompts, MOST_WAITING + 1))
    check_queue(len(listed))
    return listed


def single(prompt: Any, settings: Chat) -> Any:
    if is_conversation(prompt):
        return replace(settings, messages=prompt)
    for_template = settings.template_arguments or settings.enable_thinking is not None
    if settings.tools or settings.tool_choice != "auto" or for_template:
        raise InvalidRequestError(
            "tools, tool_choice, enable_thinking and chat_template_kwargs need a conversation, not a plain prompt."
        )
    if settings.processor_arguments is not None:
        raise InvalidRequestError("A plain prompt takes mm_processor_kwargs in its dict, beside multi_modal_data.")
    return prompt
