"""The `pagedllm` command."""

import typer

from pagedllm.cli.bench import bench
from pagedllm.cli.check import check
from pagedllm.cli.generate import generate
from pagedllm.cli.reporting import reporting_errors
from pagedllm.cli.run import run
from pagedllm.cli.serve import serve

app = typer.Typer(
    help="Paged-KV, continuously batched inference for transformers models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, serve, check, bench):
    app.command()(reporting_errors(command))
# Everything from the script's name on is the script's, and so are its errors.
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(run)
