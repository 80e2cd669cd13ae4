"""Ending a command with a line that names the cause, not with a traceback."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from pagedllm.errors import PagedLLMError


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (PagedLLMError, OSError, ValueError) as error:  # transformers' loaders raise the last two
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None

    return wrapped
