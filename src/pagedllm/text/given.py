"""Reading what a call of `LLM` is given: one prompt or several, a conversation or a prompt, and its keywords."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypedDict

from pagedllm import vllm_names
from pagedllm.checks import require
from pagedllm.engine.requests.limits import MOST_WAITING, check_queue
from pagedllm.errors import InvalidRequestError
from pagedllm.text.chat.tools import Tool, ToolChoice
from pagedllm.text.chat.writing import Chat, is_conversation
from pagedllm.text.encoder import Overrides
from pagedllm.text.images.settings import processor_arguments
from pagedllm.text.prompts import is_token_list
from pagedllm.text.scoring import is_one
from pagedllm.text.token_options import TokenOptions

_FOR_TEMPLATE = {"chat_template": str, "add_generation_prompt": bool, "continue_final_message": bool}


class PromptKeywords(TypedDict, total=False):
    tokenization_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    priority: int | Sequence[int] | None


class ChatKeywords(PromptKeywords, total=False):
    """`LLM.chat` says what they mean."""

    tools: Sequence[Tool] | None
    tool_choice: ToolChoice
    chat_template: str | None
    chat_template_content_format: str
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    enable_thinking: bool | None
    trust_control_tokens: bool


def overrides(keywords: Mapping[str, Any], known: Any = PromptKeywords) -> Overrides:
    """It refuses any of `keywords` that is not `known`."""
    for name in vllm_names.CALL.sift(keywords).keys() - known.__optional_keys__:
        raise TypeError(f"This method of LLM has no argument {name}.")
    tokens = TokenOptions.of(keywords.get("tokenization_kwargs"))
    return Overrides(tokens, processor_arguments(keywords.get("mm_processor_kwargs")))


def prompts(given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not (isinstance(given, str | bytes | Mapping) or is_token_list(given))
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


def chats(messages: Any, keywords: Mapping[str, Any]) -> list[Chat]:
    settings = _chat(keywords)
    is_one_chat = isinstance(messages, str | Mapping) or (is_conversation(messages) and len(messages) > 0)
    several = isinstance(messages, Iterable) and not is_one_chat
    return [replace(settings, messages=each) for each in (_listed(messages) if several else [messages])]


def _listed(prompts: Iterable[Any]) -> list[Any]:
    """A generator may have no end."""
    listed = list(islice(prompts, MOST_WAITING + 1))
    check_queue(len(listed))
    return listed


def single(prompt: Any, keywords: Mapping[str, Any]) -> Any:
    settings = _chat(keywords)
    if is_conversation(prompt):
        return replace(settings, messages=prompt)
    for_template = settings.template_arguments or settings.enable_thinking is not None
    if settings.tools or settings.tool_choice != "auto" or for_template:
        raise InvalidRequestError(
            "tools, tool_choice, enable_thinking and the chat template's arguments need a conversation, not a plain "
            "prompt."
        )
    return prompt


def _chat(keywords: Mapping[str, Any]) -> Chat:
    """With no messages."""
    variables = keywords.get("chat_template_kwargs")
    require(isinstance(variables, Mapping | None), "chat_template_kwargs", "a dict", variables)
    arguments = dict(variables or {})
    arguments.pop("tokenize", None)  # vLLM overrides it too
    for name, kind in _FOR_TEMPLATE.items():
        if (value := keywords.get(name)) is not None:
            require(isinstance(value, kind), name, "a string" if kind is str else "True or False", value)
            if arguments.setdefault(name, value) != value:
                raise InvalidRequestError(f"{name} is given twice. Take it out of chat_template_kwargs.")
    if isinstance(source := arguments.get("chat_template"), str) and source.endswith(".jinja") and "{" not in source:
        raise InvalidRequestError("A call's chat_template is the template itself. Give its path to LLM(...) instead.")
    if arguments.get("add_generation_prompt") and arguments.get("continue_final_message"):
        raise InvalidRequestError(
            "add_generation_prompt opens a new turn, so continue_final_message cannot be True too."
        )
    return Chat(
        (),
        keywords.get("tools"),
        keywords.get("tool_choice", "auto"),
        arguments,
        enable_thinking=keywords.get("enable_thinking"),
        trust_control_tokens=keywords.get("trust_control_tokens", False),
    )
