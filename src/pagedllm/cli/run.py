"""`pagedllm run`."""

import atexit
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from pagedllm.backend import choice

_NEARLY_ALONE = 1.5


def run(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a script unchanged, with backend="auto" as every model's default."""
    sys.argv = [script, *(arguments or [])]
    sys.path[0] = os.getcwd() if module else str(Path(script).resolve().parent)
    if not (importlib.util.find_spec(script.partition(".")[0]) if module else Path(script).exists()):
        typer.echo(f"Error: there is no {'module' if module else 'file'} {script}.", err=True)
        raise typer.Exit(2)
    # At exit, so that the script's threads have ended and its traceback has been shown.
    atexit.register(_report, choice.enable_everywhere())
    if module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


def _report(tally: choice.Tally) -> None:
    def say(line: str) -> None:
        print(f"pagedllm: {line}", file=sys.stderr)

    if not (tally.paged or tally.fallbacks):
        say("this process made no call of generate that could be paged. Plain forward passes are not touched.")
        return
    say(f"calls of generate: {tally.paged:,} paged, {tally.fallbacks.total():,} on stock.")
    for cause, count in tally.fallbacks.most_common():
        say(f"{count:,} on stock: {cause}")
    if steps := sum(counters.steps for counters in tally.counters.values()):
        size = sum(counters.chunks for counters in tally.counters.values()) / steps
        say(f"the mean batch size was {size:.1f}, over {steps:,} steps.")
        if size < _NEARLY_ALONE:
            say("calls in a loop are not batched. Pass a batch, give a pipeline a list, or call from threads.")
