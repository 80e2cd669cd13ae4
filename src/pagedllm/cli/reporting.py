"""What a command says at the terminal: no escapes, and a line that names the cause in place of a traceback."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from pagedllm.errors import PagedLLMError

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """With control characters spelled out: a terminal would obey them, and a prompt or an answer may hold any."""
    return text.translate(_CONTROLS)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (PagedLLMError, OSError, ValueError) as error:  # transformers' loaders raise the last two
            typer.echo(printable(f"Error: {error}"), err=True)
            raise typer.Exit(1) from None

    return wrapped
