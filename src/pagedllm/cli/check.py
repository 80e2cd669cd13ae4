"""`pagedllm check`."""

from typing import Annotated

import torch
import typer
from transformers import GenerationConfig

from pagedllm.backend.arguments import check_settings
from pagedllm.engine.lifecycle import registry
from pagedllm.errors import UnsupportedError
from pagedllm.models.loading import load_model
from pagedllm.models.paged_model import PagedModel

_PROMPT, _ANSWER = 96, 8


def check(
    model: Annotated[str, typer.Argument(help="A hub id or folder.")],
    dtype: Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
) -> None:
    """Say whether a model is supported, on which kernels, how close it is to stock, and how many tokens fit."""
    loaded = load_model(model, dtype, trust_remote_code)
    typer.echo(f"model:     {type(loaded).__name__}, {str(loaded.dtype).removeprefix('torch.')}, on {loaded.device}")
    try:
        engine = registry.attachment(loaded).engine(loaded)
    except UnsupportedError as error:
        typer.echo(f"supported: no. {error}")
        raise typer.Exit(1) from None
    paged, limits = engine.model, engine.limits
    typer.echo("supported: yes")
    try:
        check_settings(vars(loaded.generation_config))
    except UnsupportedError as error:
        typer.echo(f"but:       generate must override a default of its generation_config. {error}")
    loaded.generation_config = GenerationConfig()
    typer.echo(f"kernels:   {paged.kernels_name}{', with fused layers' * paged.fused}")
    for job, kernel, reason, failed in paged.choices:
        typer.echo(f"  {job + ':':<19}{kernel}, as {'a faster kernel failed: ' * failed}{reason}")
    if isinstance(paged, PagedModel):
        typer.echo(f"invariant: {'yes' if paged.invariant else 'no, so rounding can depend on the batch'}")
    for number, line in enumerate(paged.report.lines()):
        typer.echo(f"{'' if number else 'layers:':<11}{line}")

    length = max(1, min(_PROMPT, limits.max_model_len - _ANSWER))
    prompt = torch.randint(limits.vocab_size, (1, length), generator=torch.Generator().manual_seed(0)).to(loaded.device)
    output = loaded.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_ANSWER,
        return_dict_in_generate=True,
        output_logits=True,
        backend="paged",
    )
    with torch.no_grad():
        expected = loaded(output.sequences[:, :-1]).logits[0, length - 1 :].float()
    distance = (torch.cat(output.logits) - expected).abs().max()
    typer.echo(
        f"logits:    at most {distance:.1e} from stock's, which spread over {expected.max() - expected.min():.0f}, "
        f"in {len(expected)} steps after {length} random tokens"
    )
    typer.echo(f"capacity:  {limits.pool_tokens:,} tokens in the KV pool; max_model_len is {limits.max_model_len:,}")
