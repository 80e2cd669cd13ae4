"""The attention function that a shadow's layers call.

The step reaches it through a context variable, because some models drop keyword arguments on the way down.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "pagedllm"

# (module, query, key, value, the other arguments), each tensor `[1, heads, tokens, dim]` -> `[tokens, heads, dim]`
Handler = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

_handler: ContextVar[Handler] = ContextVar("pagedllm_attention")


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    arguments["attention_mask"] = attention_mask
    return _handler.get()(module, query, key, value, arguments)[None], None


def register() -> None:
    AttentionInterface.register(NAME, _attention)
