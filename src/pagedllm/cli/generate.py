"""`pagedllm generate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from pagedllm.bench.contenders import padded_batch
from pagedllm.bench.timing import timed
from pagedllm.cli.engine_options import with_engine_options
from pagedllm.cli.file_run import answer_file, note_unanswered
from pagedllm.cli.pipes import STANDARD, saved_if_pipe
from pagedllm.cli.prompt_file import Format, PromptFile
from pagedllm.cli.replies import ends_in_reasoning
from pagedllm.cli.reporting import printable
from pagedllm.cli.settings import Settings
from pagedllm.devices import is_gpu
from pagedllm.engine.notices import describe_kernels
from pagedllm.frameworks import DEFAULT_MODEL
from pagedllm.insides import engine_of, loaded_model
from pagedllm.llm import LLM
from pagedllm.models.loading import load_model
from pagedllm.outputs import RequestOutput
from pagedllm.sampling_params import SamplingParams
from pagedllm.text.defaults import end_tokens


@with_engine_options
def generate(
    context: typer.Context,
    prompts: Annotated[list[str] | None, typer.Argument(help="One or more prompts, answered as a batch.")] = None,
    model: Annotated[str, typer.Option(help="A hub id or folder.")] = DEFAULT_MODEL,
    dtype: Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest answer, with its reasoning. By default, 128.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="By default 0, which is greedy.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the likeliest tokens up to this probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first. By default, its chat template decides.")
    ] = None,
    trust_control_tokens: Annotated[
        bool, typer.Option("--trust-control-tokens", help="Let a control token spelled in a prompt count as one.")
    ] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Time stock transformers on the same batch.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
    input: Annotated[
        Path | None, typer.Option(help="A file of prompts: text, JSON or CSV. Give - for standard input.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="A JSON Lines file for the results of --input. The same command resumes it.")
    ] = None,
    format: Annotated[Format | None, typer.Option(help="That of --input. By default, its name says.")] = None,
    encoding: Annotated[str, typer.Option(help="That of --input.")] = "utf-8",
    column: Annotated[
        str | None, typer.Option(help='The CSV column or JSON field that holds the prompts. By default, "prompt".')
    ] = None,
    delimiter: Annotated[str | None, typer.Option(help="That of CSV. By default, its first row shows.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Answer prompts. The answers go to standard output, and the speed to standard error."""
    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    sampling = {name: value for name, value in flags.items() if value is not None}
    settings = Settings(model, dtype, trust_remote_code, sampling, raw, thinking, trust_control_tokens, options)
    if input is not None:
        if prompts or compare:
            context.fail("--input goes with neither prompts as arguments nor --compare.")
        with saved_if_pipe(input) as saved:
            file = PromptFile(input, format, encoding, column, delimiter, saved)
            answer_file(file, None if output == STANDARD else output, settings)
    elif not prompts or prompts == ["-"]:
        context.fail("Give one or more prompts, --input FILE, or --input - for standard input.")
    elif raw and thinking is not None:
        context.fail("--thinking and --no-thinking need the chat template, which --raw leaves out.")
    elif output or format or column or delimiter or encoding != "utf-8":
        context.fail("--output, --format, --encoding, --column and --delimiter need --input.")
    elif compare and settings.is_split:
        context.fail("--compare needs the whole model in one process, so it cannot be split over ranks.")
    else:
        _answer(prompts, settings, compare)


def _answer(prompts: list[str], settings: Settings, compare: bool) -> None:
    params, trust = settings.params, settings.trust_remote_code
    model = settings.model if settings.is_split else load_model(settings.model, settings.dtype, trust)
    with LLM(model, **settings.for_llm) as llm:
        loaded = loaded_model(llm)
        paged = engine_of(llm).model
        # Start-up is not speed. But Triton's interpreter has none, and takes seconds a step.
        if is_gpu(paged.device) or paged.kernels_name != "Triton":
            llm.generate({"prompt_token_ids": [0]}, replace(params, max_tokens=1))
        if settings.raw or llm.get_tokenizer().chat_template is None:
            seconds, outputs = timed(lambda: llm.generate(prompts, params))
        else:
            chats = [settings.chat([{"role": "user", "content": text}]) for text in prompts]
            seconds, outputs = timed(lambda: llm.generate(chats, params))

    for prompt, output in zip(prompts, outputs, strict=True):
        (answer,) = output.outputs
        typer.echo(printable(f"> {prompt}"))
        if answer.reasoning:
            typer.echo(printable(f"reasoning: {answer.reasoning}"), err=True)
        typer.echo(printable(f"{answer.content}\n"))
    note_unanswered(sum(map(ends_in_reasoning, outputs)))
    typer.echo(f"{'kernels:':<20}{describe_kernels(paged)}", err=True)
    speed = _report("pagedllm", [output.outputs[0].token_ids for output in outputs], seconds)
    if compare:
        _compare(loaded, end_tokens(loaded.generation_config, llm.get_tokenizer()), outputs, params, speed)


def _report(label: str, answers: list[list[int]], seconds: float) -> float:
    tokens = sum(map(len, answers))
    typer.echo(f"{label + ':':<20}{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.1f} tokens/s", err=True)
    return tokens / seconds


def _compare(
    model: Any, ends: frozenset[int], outputs: list[RequestOutput], params: SamplingParams, speed: float
) -> None:
    arguments: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": sorted(ends) or None}
    if params.temperature:
        arguments.update(do_sample=True, temperature=params.temperature, top_p=params.top_p, top_k=0)
    padded_batch(model, [[0]], max_new_tokens=1, **arguments)
    prompts = [output.prompt_token_ids for output in outputs]
    seconds, rows = timed(lambda: padded_batch(model, prompts, max_new_tokens=params.max_tokens, **arguments))
    answers = [row[: next((n for n, token in enumerate(row, 1) if token in ends), None)] for row in rows]
    verdict = f"pagedllm is {speed / _report('stock transformers', answers, seconds):.1f}x as fast"
    if not params.temperature:
        same = sum(answer == output.outputs[0].token_ids for answer, output in zip(answers, outputs, strict=True))
        verdict += f", and {same} of {len(answers)} answers are the same, token for token"
    typer.echo(f"{verdict}.", err=True)
