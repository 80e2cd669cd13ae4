"""From what the user passes to token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pagedllm.checks import is_integer, require
from pagedllm.columns import PLAIN, Columns
from pagedllm.errors import InvalidRequestError
from pagedllm.text.control_tokens import control_tokens
from pagedllm.text.demands import write_turns
from pagedllm.text.history import fit_to_template
from pagedllm.text.shield import Shield
from pagedllm.text.sizes import check_count, check_data
from pagedllm.text.templates import Template
from pagedllm.text.tools import Offer, Tool, ToolChoice, make_offer, with_parsed_calls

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


@dataclass(frozen=True)
class Text:
    """A prompt from a framework. With `as_turn` it is a user's turn, unless it is already templated."""

    text: str
    as_turn: bool = True
    plain: Sequence[int] = ()  # in text that is sent as it is, the sorted places that no control token may cover
    chat: Mapping[str, Any] = field(default_factory=dict)  # the other fields of its `Chat`, if it becomes a turn


Prompt = str | Mapping[str, Any] | Chat | Text


class Encoded(NamedTuple):
    text: str | None
    tokens: list[int]
    offer: Offer | None = None
    form: Any = None  # that of the reply
    columns: Columns = PLAIN


class _Written(NamedTuple):
    text: str
    add_special_tokens: bool
    offer: Offer | None = None
    form: Any = None
    plain: Sequence[int] = ()
    template: Template | None = None  # which says what the control tokens are; by default, the tokenizer's


def encode_prompt(
    tokenizer: Any, name: str, prompt: Prompt, check: Callable[[str, str], None] | None = None
) -> Encoded:
    """`check` is given the name and the text, before that is tokenised."""
    if isinstance(prompt, Mapping) and prompt.keys() == {"prompt_token_ids"}:
        ids = prompt["prompt_token_ids"]
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        # One of each type, since asking about every id would take most of a batch's preparation.
        if not isinstance(ids, Sequence) or not all(map(is_integer, {type(token): token for token in ids}.values())):
            raise InvalidRequestError(f"The prompt_token_ids of {name} must be a flat list of integers.")
        return Encoded(None, list(map(int, ids)))
    written = _write(tokenizer, name, prompt)
    if check is not None:
        check(name, written.text)
    return Encoded(written.text, _encode(tokenizer, name, written), written.offer, written.form)


def encode_text(tokenizer: Any, name: str, text: str, plain: Sequence[int] = ()) -> list[int]:
    """With no token added. No control token may cover the places in `plain`."""
    return _encode(tokenizer, name, _Written(text, False, plain=plain))


def _write(tokenizer: Any, name: str, prompt: Prompt) -> _Written:
    if isinstance(prompt, Chat):
        return _write_chat(tokenizer, name, prompt)
    if isinstance(prompt, Text):
        return _write_text(tokenizer, name, prompt)
    if isinstance(prompt, Mapping) and prompt.keys() == {"prompt"}:
        prompt = prompt["prompt"]
    if not isinstance(prompt, str):
        kind = (
            f"a dict of {', '.join(map(str, prompt))}" if isinstance(prompt, Mapping) else f"a {type(prompt).__name__}"
        )
        raise InvalidRequestError(f'{name} must be a string or {{"prompt_token_ids": [...]}}, but is {kind}.')
    # Empty even where the tokenizer would add a BOS, so that every model treats it alike.
    return _Written(prompt, add_special_tokens=bool(prompt))


def _write_text(tokenizer: Any, name: str, prompt: Text) -> _Written:
    text = prompt.text
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, but is a {type(text).__name__}.")
    if prompt.as_turn and tokenizer.chat_template is not None and not Template(tokenizer, {}).wrote(text):
        return _write_chat(tokenizer, name, Chat([{"role": "user", "content": text}], **prompt.chat))
    start = len(text) - len(text.lstrip())
    has_bos = (
        tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token, start) and start not in prompt.plain
    )
    return _Written(text, add_special_tokens=bool(text) and not has_bos, plain=prompt.plain)


def _write_chat(tokenizer: Any, name: str, chat: Chat) -> _Written:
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
            "The tokenizer has no chat template. Use generate with plain text, "
            'or pass chat_template_kwargs={"chat_template": ...}.'
        )
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    check_count(name, len(messages), "messages", _MOST_MESSAGES)
    check_data(name, [messages, arguments], _LONGEST_CHAT)
    messages = [with_parsed_calls(name, _with_plain_text(name, message)) for message in messages]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    check_count(name, len(calls), "tool calls", _MOST_MESSAGES)
    check_data(name, calls, _LONGEST_CHAT)  # their arguments may have been text until now
    offer = make_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)

    # Before fitting, which may write markers of its own into the messages.
    template, shield, shown = Template(tokenizer, arguments), None, offer
    if not trust:
        shield = Shield(control_tokens(template), [messages, arguments, offer])
        messages = [shield.cover_message(message) for message in messages]
        arguments |= {key: shield.cover(arguments[key]) for key in ("documents", "tools") if key in arguments}
        shown = offer and replace(offer, schemas=shield.cover(offer.schemas))
    messages, form = fit_to_template(tokenizer, messages, shown, arguments, chat.enable_thinking)
    try:
        text = write_turns(Template(tokenizer, arguments), name, messages, arguments)
    except InvalidRequestError as error:
        error.args = (shield.uncover(str(error))[0],) if shield else error.args
        raise
    text, plain = shield.uncover(text) if shield else (text, [])
    return _Written(text, False, offer, form, plain, template)  # the template has written the special tokens


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and (not value or isinstance(value[0], Mapping))


def require_tokenizer(tokenizer: Any, user: str) -> Any:
    if tokenizer is None:
        raise InvalidRequestError(f"{user} needs a tokenizer, and the model names none. Pass tokenizer= to LLM.")
    return tokenizer


def _encode(tokenizer: Any, name: str, written: _Written) -> list[int]:
    text, add_special_tokens = written.text, written.add_special_tokens
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not valid Unicode: {error}.") from None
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


def _with_plain_text(name: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Content may be a list of parts, as in OpenAI's API, and most templates would print the list."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return message
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise InvalidRequestError(f'{name} has content that is not text. Each part must be {{"text": ...}}.')
    return {**message, "content": "\n".join(part["text"] for part in parts)}
