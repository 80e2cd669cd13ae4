from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from pagedllm.cli.engine_options import with_engine_options
from pagedllm.cli.reporting import reporting_errors
from pagedllm.options import Options


def call(*arguments):
    app, seen = typer.Typer(rich_markup_mode=None), []

    @with_engine_options
    def command(model: str, port: int = 1, *, options: dict) -> None:
        seen.append((model, port, options))

    app.command()(reporting_errors(command))
    return CliRunner().invoke(app, list(arguments)), seen


def test_every_option_has_a_flag():
    result, _ = call("--help")
    assert all(f"--{option.name.replace('_', '-')} " in result.output.replace(",", " ") for option in fields(Options))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--max-model-len", "8K", "--max-num-seqs=1.5k"], {"max_model_len": 8192, "max_num_seqs": 1500}),
        (["--max-model-len", "-1", "-tp", "2"], {"max_model_len": -1, "tensor_parallel_size": 2}),
        (["--no-enable-prefix-caching", "--enforce-eager"], {"enable_prefix_caching": False, "enforce_eager": True}),
        (["--gpu-memory-utilization", ".5"], {"gpu_memory_utilization": 0.5}),
        (["--kv-cache-dtype", "fp8"], {"kv_cache_dtype": "fp8"}),
        (["--speculative-config", "null"], {"speculative_config": None}),
        (["--speculative-config", '{"model": "small"}'], {"speculative_config": {"model": "small"}}),
    ],
)
def test_a_command_gets_only_the_options_that_were_given(flags, options):
    result, seen = call("name", "--port", "2", *flags)
    assert seen == [("name", 2, options)], result.output


@pytest.mark.parametrize("flag", ["--max-num-seqs", "--gpu-memory-utilization", "--speculative-config"])
def test_a_value_that_cannot_be_read_is_refused_with_its_flag(flag):
    result, seen = call("name", flag, "many")
    assert (result.exit_code, seen) == (2, [])
    assert f"{flag}: 'many' is not" in result.output
