"""Counting the tokens of any list of messages, and not only of one that could be sent.

`trim_messages` counts the system message apart from the others, and those in reverse order. So that it keeps all that
fits, the two counts must add up to the prompt's length, and a list that the template rejects must still have one.
"""

import json
from dataclasses import replace
from typing import Any

from pagedllm import InvalidRequestError
from pagedllm.frameworks import Chat, LazyModel

_QUESTION = {"role": "user", "content": "?"}


def count(model: LazyModel, chat: Chat) -> int:
    if all(turn["role"] == "system" for turn in chat.messages):
        # What they add to a prompt. It is below zero where they take the place of a longer one of the template's own.
        alone = model.length(replace(chat, messages=[_QUESTION], tools=None))
        return model.length(replace(chat, messages=[*chat.messages, _QUESTION])) - alone
    try:
        return model.length(chat)
    except InvalidRequestError:
        return model.length(replace(chat, messages=_alternating(chat.messages)))


def _alternating(turns: Any) -> list[dict[str, Any]]:
    """The same words as a plain conversation, which every template takes. It is seldom shorter."""
    plain: list[dict[str, Any]] = []
    for turn in turns:
        is_reply, content = turn["role"] == "assistant", turn["content"]
        if is_reply != (len(plain) % 2 == 1):
            plain.append({"role": "user" if is_reply else "assistant", "content": "?"})
        if "tool_calls" in turn:
            content = f"{content}{json.dumps(turn['tool_calls'], ensure_ascii=False, default=str)}"
        plain.append({"role": "assistant" if is_reply else "user", "content": content})
    return plain
