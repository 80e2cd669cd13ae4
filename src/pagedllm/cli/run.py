"""`pagedllm run`."""

import os
import shutil
import sys
import sysconfig
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

from pagedllm.backend.run import following
from pagedllm.cli.engine_options import with_engine_options
from pagedllm.cli.reporting import printable, reporting_errors

# What a console script's own file does, but on this Python, which is known to have pagedllm.
_CONSOLE_SCRIPT = """
import sys
from importlib.metadata import entry_points
_, name, *sys.argv = sys.argv
sys.exit(entry_points(group="console_scripts")[name].load()())
"""


@reporting_errors
@with_engine_options
def run(
    script: Annotated[
        str, typer.Argument(help="A Python file, a console script such as lm_eval, or with -m a module.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    *,
    options: dict[str, Any],
) -> None:
    """Run a script unchanged, with backend="auto" as every model's default. The engine's flags come before it."""
    if module:
        start = ["-m", script]
    elif not Path(script).is_file() and script in entry_points(group="console_scripts").names:
        # Launchers such as Lightning's start their other ranks from sys.argv[0], so it must be the script's file.
        file = shutil.which(script, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
        start = ["-P", "-c", _CONSOLE_SCRIPT, script, file or script]
    elif Path(script).exists():
        start = ["--", script]
    else:
        cause = f"there is no file {script}, and no console script of that name in this Python's environment"
        typer.echo(printable(f"Error: {cause}. Give a Python file's path, with no python before it."), err=True)
        raise typer.Exit(2)
    environment = dict(os.environ)
    following.begin(environment, options)
    # A fresh interpreter: this one has imported libraries that read the environment, which the script may set first.
    os.execve(sys.executable, [sys.executable, *start, *(arguments or [])], environment)
