"""Giving a template the tools, calls and reasoning of a conversation in the way that it wants them."""

from collections.abc import Mapping
from typing import Any

from pagedllm.errors import InvalidRequestError
from pagedllm.text.plain_tools import spell_out
from pagedllm.text.templates import Template
from pagedllm.text.tool_calls import can_read
from pagedllm.text.tools import Offer, one_call_a_turn


def fit_to_template(
    tokenizer: Any,
    messages: list[Mapping[str, Any]],
    offer: Offer | None,
    arguments: dict[str, Any],
    enable_thinking: bool | None,
) -> tuple[list[Mapping[str, Any]], Any]:
    """The messages, whose contents are strings, and the form of the reply. It adds to the template's `arguments`."""
    written_call = None
    if "tools" in arguments:  # for the template alone
        if offer is not None:
            raise InvalidRequestError("tools is given twice. Take it out of chat_template_kwargs.")
    elif offer is not None or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        template = Template(tokenizer, arguments)
        written_call = template.written_call()
        # A call in a form that nothing here can read would pass for the answer.
        if written_call is None or (offer is not None and not can_read(tokenizer, written_call)):
            messages, written_call = spell_out(messages, offer, template.shows_system()), None
        else:
            if (
                any(len(message.get("tool_calls", ())) > 1 for message in messages)
                and not template.shows_several_calls()
            ):
                messages = one_call_a_turn(messages)
            if offer is not None:
                arguments["tools"] = offer.schemas
    return messages, written_call
