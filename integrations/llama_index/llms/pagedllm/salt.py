"""Hiding a call's `cache_salt` from spans, events and callbacks, which are all shown its arguments."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from pagedllm.frameworks import hide_salt

Class = TypeVar("Class", bound=type)

_METHODS = (
    *(
        form + name
        for name in ("complete", "chat", "chat_with_tools", "structured_predict")
        for form in ("", "a", "stream_", "astream_")
    ),
    *("predict_and_call", "apredict_and_call"),
)


def hiding_salt(cls: Class) -> Class:
    """For the finished class, since LlamaIndex puts its spans around a method's own decorators."""
    for name in _METHODS:
        setattr(cls, name, _hiding(inspect.getattr_static(cls, name)))
    return cls


def _hiding(method: Any) -> Callable[..., Any]:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, type(self))(*args, **hide_salt(kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return wraps(method)(acall if inspect.iscoroutinefunction(method) else call)
