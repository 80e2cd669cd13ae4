"""`pagedllm serve`."""

import json
from typing import Annotated, Any

import typer

from pagedllm.cli.engine_options import with_engine_options
from pagedllm.cli.reporting import printable
from pagedllm.errors import InvalidRequestError, UnsupportedError
from pagedllm.llm import LLM


@with_engine_options
def serve(
    model: Annotated[str, typer.Argument(help="A hub id or folder.")],
    host: Annotated[str, typer.Option(help="Where to listen. Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help="What clients must send. By default, the variable PAGEDLLM_API_KEY.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients give as the model. By default, the hub id or the folder's name.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="An adapter to serve as a model. Repeat it for more.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most answers that may run or wait at once.")] = 1024,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = 32 * 2**20,
    dtype: Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    tokenizer: Annotated[str | None, typer.Option(help="A hub id or folder. By default, the model's own.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the model on the hub.")] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, in place of the model's own.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
    limit_mm_per_prompt: Annotated[
        Any, typer.Option(parser=json.loads, metavar="<json>", help='The most images in a prompt: {"image": 4}.')
    ] = None,
    mm_processor_kwargs: Annotated[
        Any, typer.Option(parser=json.loads, metavar="<json>", help="Arguments for the model's processor.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Answer OpenAI's clients over HTTP."""
    try:
        from pagedllm.server import access, app, listening
    except ModuleNotFoundError as error:
        raise UnsupportedError(f'pagedllm serve needs {error.name}. Run: pip install "pagedllm[server]"') from error

    # All that can be checked comes before the model is loaded.
    key, adapters = access.find_key(api_key), _adapters(lora_modules or [])
    if key is None and not access.is_loopback(host):
        raise InvalidRequestError(
            f"Other machines could reach --host {host!r}, so it needs an API key. "
            f"Set {access.KEY_VARIABLE}, or pass --api-key."
        )
    images = {"limit_mm_per_prompt": limit_mm_per_prompt, "mm_processor_kwargs": mm_processor_kwargs}
    loading = {"revision": revision, "chat_template": chat_template, **images}
    with (
        listening.listen(host, port) as listener,
        LLM(
            model,
            tokenizer,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            **loading,
            **options,
        ) as llm,
    ):
        api = app(
            llm,
            served_model_name=served_model_name,
            adapters=adapters,
            api_key=key,
            max_queue=max_queue,
            max_body_bytes=max_body_bytes,
        )
        typer.echo(printable(f"Serving {', '.join(api.state.models)} at {listening.base_url(listener)}"), err=True)
        listening.new_server(api, quiet=False).run([listener])


def _adapters(given: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for each in given:
        name, _, path = each.partition("=")
        if not (name and path) or name in adapters:
            raise InvalidRequestError(f"--lora-modules takes NAME=PATH, with each name once, but was given {each!r}.")
        adapters[name] = path
    return adapters
