"""`pagedllm bench`."""

from pathlib import Path
from typing import Annotated

import typer

from pagedllm.bench.settings import DtypeName, PeerName, Settings, WorkloadName
from pagedllm.bench.suite import Suite


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub id or folder. By default SmolLM2-135M on a CPU, where single, mixed and shared also run on "
            "SmolLM2-360M, and random weights in real shapes on a GPU."
        ),
    ] = None,
    dtype: Annotated[
        list[DtypeName] | None,
        typer.Option(
            help="For pagedllm and every peer; may be repeated. single, mixed and shared run in each, and the rest "
            "in the first. By default float32 and bfloat16 on a CPU, and bfloat16 on a GPU that has it."
        ),
    ] = None,
    workload: Annotated[
        list[WorkloadName] | None,
        typer.Option(
            help="Run only this one; may be repeated. "
            "By default, all but grpo, draft, calls, frameworks, ranks, moe, hybrid and fp8."
        ),
    ] = None,
    peer: Annotated[
        list[PeerName] | None,
        typer.Option(help="Compare only with this; may be repeated. invariant and streamer are our own modes."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Take the best of this many runs, made in turns.")] = 1,
    limit: Annotated[
        float | None, typer.Option(min=1, help="Seconds that a peer gets for a run: 600 on a CPU, and 30 on a GPU.")
    ] = None,
    openvino: Annotated[
        Path | None, typer.Option(envvar="PAGEDLLM_OPENVINO", help="The environment that scripts/setup-openvino made.")
    ] = None,
    vllm: Annotated[
        Path | None, typer.Option(envvar="PAGEDLLM_VLLM", help="The environment that has vLLM, if this one does not.")
    ] = None,
    output: Annotated[Path | None, typer.Option(file_okay=False, help="A folder for results.json and plots.")] = None,
) -> None:
    """Time pagedllm beside its peers and this machine's floor."""
    Suite(Settings(model, workload or (), peer or (), repeats, limit, openvino, output, dtype or (), vllm)).run()
