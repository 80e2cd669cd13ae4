"""Our errors as LangChain's, which agents and middleware catch. Each is still one of ours too."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.exceptions import ContextOverflowError, ModelTimeoutError

from pagedllm.frameworks import CallTimeoutError, TooLongError


class PagedContextOverflowError(TooLongError, ContextOverflowError):
    """The prompt does not fit the window or the KV pool."""


class PagedTimeoutError(CallTimeoutError, ModelTimeoutError):
    """The request took longer than its `timeout`, and was cancelled."""


@contextmanager
def as_langchains() -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        raise PagedContextOverflowError(*error.args) from None
    except CallTimeoutError as error:
        raise PagedTimeoutError(*error.args) from None
