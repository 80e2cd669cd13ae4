"""`pagedllm bench`."""

from enum import StrEnum
from typing import Annotated

import typer

from pagedllm.bench import suite


class WorkloadName(StrEnum):
    SINGLE = "single"
    MIXED = "mixed"
    SHARED = "shared"
    CALLS = "calls"
    FRAMEWORKS = "frameworks"


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub id or folder. By default SmolLM2-135M on a CPU, and random weights in real shapes on a GPU."
        ),
    ] = None,
    workload: Annotated[list[WorkloadName] | None, typer.Option(help="Run only this one; may be repeated.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Take the best of this many runs.")] = 1,
) -> None:
    """Time pagedllm beside stock transformers and this machine's floor."""
    suite.run(model, workload or [], repeats)
