"""The errors that pagedllm raises."""

import re


class PagedLLMError(Exception):
    """The base of all of pagedllm's errors."""


class UnsupportedError(PagedLLMError):
    """The engine cannot run this model or argument rightly. Nothing was started."""


class InvalidRequestError(PagedLLMError, ValueError):
    """A prompt or setting is wrong. The engine and other requests are unharmed."""


class EngineError(PagedLLMError):
    """The engine failed while it held the request. `__cause__` says why, and the next call starts afresh."""


class PoolGrowthError(RuntimeError):
    """There was no memory for a larger pool."""


class LimitError(InvalidRequestError):
    """A request is outside the engine's limits, which stock transformers may not share."""


class TooLongError(LimitError):
    """A prompt does not fit the window or the pool."""


def without_index(error: PagedLLMError) -> str:
    """Its message, for a user who does not know the batch that the prompt ran in."""
    return re.sub(r"\bprompt \d+\b", lambda found: "the prompt" if found.start() else "The prompt", str(error), count=1)
