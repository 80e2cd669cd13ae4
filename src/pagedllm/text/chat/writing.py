"""From a conversation to the text that its chat template writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pagedllm.checks import require
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.text.chat import content
from pagedllm.text.chat.control_tokens import control_tokens
from pagedllm.text.chat.demands import write_turns
from pagedllm.text.chat.history import fit_to_template
from pagedllm.text.chat.shield import Shield
from pagedllm.text.chat.templates import Template
from pagedllm.text.chat.tools import Tool, ToolChoice, make_offer, with_parsed_calls
from pagedllm.text.images.vision import Vision
from pagedllm.text.sizes import check_count, check_data
from pagedllm.text.tokenizing import Written, require_tokenizer

Conversation = Sequence[Mapping[str, Any]]

_MOST_MESSAGES = 10_000  # some templates scan the whole conversation for each message
_LONGEST_CHAT = 100_000_000


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation."""

    messages: Conversation
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice | None = "auto"
    template_arguments: Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None  # by default, only for a model that was trained on tools
    enable_thinking: bool | None = None  # by default, as the template has it
    trust_control_tokens: bool = False  # whether one that is spelled in a message counts as the token
    processor_arguments: Mapping[str, Any] | None = None
    as_text: bool = False  # it is tokenised as raw text is, so it gets a BOS if the template writes none


def write_chat(tokenizer: Any, name: str, chat: Chat, vision: Vision) -> Written:
    messages = chat.messages
    if (
        not messages
        or not is_conversation(messages)
        or not all(isinstance(m, Mapping) and "role" in m for m in messages)
    ):
        raise InvalidRequestError(
            f'{name} must be a list of one or more messages, like {{"role": "user", "content": "Hi"}}.'
        )
    trust = chat.trust_control_tokens
    require(isinstance(trust, bool), "trust_control_tokens", "True or False", trust)
    arguments = dict(chat.template_arguments or {})
    if require_tokenizer(tokenizer, name).chat_template is None and "chat_template" not in arguments:
        raise InvalidRequestError(
            "The tokenizer has no chat template. Use generate with plain text, or pass chat_template=."
        )
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    check_count(name, len(messages), "messages", _MOST_MESSAGES)
    messages, images = content.take_images(name, messages)
    vision.check_count(name, len(images))
    check_data(name, [messages, arguments], _LONGEST_CHAT)
    template = Template(tokenizer, arguments)
    keeps_parts = vision.processor is not None and template.reads_parts()
    messages = [with_parsed_calls(name, content.as_string(message, keeps_parts)) for message in messages]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    check_count(name, len(calls), "tool calls", _MOST_MESSAGES)
    check_data(name, calls, _LONGEST_CHAT)  # their arguments may have been text until now
    offer = make_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    last = messages[-1].get("content") if arguments.get("continue_final_message") else None
    continued = "".join(content.texts_of(last)) if isinstance(last, str) else ""

    # Before fitting, which may write markers of its own into the messages.
    shield, shown = None, offer
    if not trust:
        shield = Shield(control_tokens(template), [messages, arguments, offer], vision.placeholders)
        messages = [shield.cover_message(message) for message in messages]
        arguments |= {key: shield.cover(arguments[key]) for key in ("documents", "tools") if key in arguments}
        shown = offer and replace(offer, schemas=shield.cover(offer.schemas))
    messages, form = fit_to_template(tokenizer, messages, shown, arguments, chat.enable_thinking)
    if images:
        _check_images_show(name, template, messages, vision)
        images = [images[number] for number in content.image_numbers(messages)]
    try:
        text = write_turns(Template(tokenizer, arguments), name, messages, arguments)
    except InvalidRequestError as error:
        error.args = (shield.uncover(str(error))[0],) if shield else error.args
        raise
    text, plain = shield.uncover(text) if shield else (text, [])
    # The template has written the special tokens.
    return Written(text, False, offer, form, plain, template, shield, images, chat.processor_arguments, continued)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and (not value or isinstance(value[0], Mapping))


def _check_images_show(name: str, template: Template, messages: Conversation, vision: Vision) -> None:
    if not template.reads_parts():
        raise InvalidRequestError(
            f"{name} has an image, but the chat template reads only strings. Use generate with multi_modal_data."
        )
    results = sum(message["role"] == "tool" and bool(content.image_numbers([message])) for message in messages)
    if results > 1 and getattr(vision.processor, "reorder_tool_results_in_template_order", False):
        raise UnsupportedError(
            f"{name} has images in several tool results, which this chat template may show in another order. "
            "Put the images in a user's message."
        )
