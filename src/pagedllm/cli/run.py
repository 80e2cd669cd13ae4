"""`pagedllm run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer


def run(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a script unchanged, with backend="auto" as every model's default."""
    if not (module or Path(script).exists()):
        typer.echo(f"Error: there is no file {script}.", err=True)
        raise typer.Exit(2)
    # A fresh interpreter: this one has imported libraries that read the environment, which the script may set first.
    launcher = str(Path(__file__).with_name("launcher.py"))
    os.execv(
        sys.executable, [sys.executable, "-P", launcher, "module" if module else "file", script, *(arguments or [])]
    )
