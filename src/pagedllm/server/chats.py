"""Reading a request for `/v1/chat/completions`."""

from typing import Any

from pagedllm.server import messages, template_variables, tools
from pagedllm.server.errors import bad
from pagedllm.server.fields import Fields
from pagedllm.server.limits import MOST_LOGPROBS
from pagedllm.server.order import Order, check_form, decoding
from pagedllm.server.replies import ChatReply
from pagedllm.text.chat.writing import Chat
from pagedllm.text.settings import to_params

_REFUSED = {
    "audio": (None, "The server answers in text."),
    "modalities": (["text"], "The server answers in text."),
    "functions": ([], "Use tools."),
    "function_call": (None, "Use tool_choice."),
    "moderation": (None, "The server moderates nothing."),
    "verbosity": ("medium", "Say in the prompt how long the answer should be."),
    "web_search_options": (None, "The server searches nothing."),
    "chat_template": (None, "A template is code, so only the server's operator may choose it."),
}


def read(body: Fields, tokenizer: Any, streams: bool) -> Order:
    if tokenizer.chat_template is None:
        raise bad("model", "has no chat template. Use /v1/completions.")
    body.refuse(_REFUSED)
    arguments, thinking = template_variables.read(body, tokenizer)
    offered, choice = tools.read(body)
    several = body.take("parallel_tool_calls", bool)
    chat = Chat(
        messages.read(body),
        tools=offered,
        tool_choice=choice,
        parallel_tool_calls=several,
        template_arguments=arguments,
        enable_thinking=thinking,
    )
    logprobs = _logprobs(body)
    named = {"max_tokens": None, **decoding(body), "logprobs": logprobs}
    check_form("tools", offered, named["n"])
    if "structured_outputs" not in named:
        named["structured_outputs"] = tools.strict_form(tokenizer, chat)
    return Order([chat], to_params(named), ChatReply(logprobs or 0, one_call=several is False))


def _logprobs(body: Fields) -> int | None:
    wanted, alternatives = body.take("logprobs", bool), body.count("top_logprobs", 0, MOST_LOGPROBS)
    if alternatives and not wanted:
        raise bad("top_logprobs", "needs logprobs to be true.")
    return alternatives or 0 if wanted else None
