"""Errors in OpenAI's shape. A client hears of its own mistakes, and only the log of any other."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

from pagedllm.errors import InvalidRequestError, TooLongError, UnsupportedError
from pagedllm.lora_request import LoRARequest

_TOO_LONG = "context_length_exceeded"
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad(param: str, complaint: str) -> ApiError:
    return ApiError(400, f"{param} {complaint}", param)


def closed_error() -> ApiError:
    return ApiError(503, "The model has been closed.")


def private_phrases(model: str, adapters: Iterable[LoRARequest]) -> list[str]:
    """What shows that a message of `LLM`'s is about this machine's files, and so is meant for the operator."""
    folders = [sys.prefix, os.getcwd(), os.path.expanduser("~"), os.path.dirname(os.path.dirname(__file__))]
    return [
        *(os.path.join(folder, "") for folder in folders if folder != os.path.dirname(folder)),
        *([model] if os.path.isabs(model) else []),
        *(f" in {adapter.lora_path}" for adapter in adapters),
    ]


def for_client(error: Exception, private: Iterable[str]) -> ApiError:
    if isinstance(error, ApiError):
        return error
    message = str(error)
    if isinstance(error, InvalidRequestError | UnsupportedError) and not any(each in message for each in private):
        if isinstance(error, TooLongError):  # LangChain looks for the code in the message
            return ApiError(400, f"{_TOO_LONG}: {message}", code=_TOO_LONG)
        return ApiError(400, message)
    logging.getLogger("pagedllm").error("The server could not answer a request.", exc_info=error)
    return ApiError(500, "The server could not answer. Its log says why.")
