"""The `pagedllm` command."""

import typer

from pagedllm.cli.bench import bench
from pagedllm.cli.generate import generate
from pagedllm.cli.reporting import reporting_errors

app = typer.Typer(
    help="Paged-KV, continuously batched inference for transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench):
    app.command()(reporting_errors(command))
