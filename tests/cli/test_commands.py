import re

import pytest
from typer.testing import CliRunner

import tiny
from pagedllm import LLM
from pagedllm.cli import app
from pagedllm.cli.reporting import printable


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("raw", [False, True])
def test_generate_answers_and_compares(folder, raw):
    result = run("generate", "[b]Hi[/b]", "你好", "--model", folder, "--max-tokens", "9", "--compare", *["--raw"] * raw)
    params = tiny.greedy(9, ignore_eos=False)
    with LLM(folder) as llm:
        (expected,) = llm.generate("你好", params) if raw else llm.chat([{"role": "user", "content": "你好"}], params)

    assert result.stdout.startswith("> [b]Hi[/b]\n")
    assert result.stdout_bytes.decode().endswith(f"> 你好\n{printable(expected.outputs[0].text)}\n\n")
    assert re.search(
        r"pagedllm: .*tokens/s\nstock transformers: .*tokens/s\n.*2 of 2 answers are the same", result.stderr
    )


def test_a_mistake_ends_with_one_line(folder, tmp_path):
    for arguments, cause in [
        (("--model", folder, "--top-p", "7"), "top_p"),
        (("--model", str(tmp_path)), str(tmp_path)),
    ]:
        result = run("generate", "Hi", *arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert re.search(f"^Error: .*{re.escape(cause)}", result.stderr, re.MULTILINE)


@pytest.mark.slow
def test_bench_reports_each_contender(folder):
    result = run(
        "bench",
        "--model",
        folder,
        "--workload",
        "shared",
        "--workload",
        "calls",
        "--repeats",
        "1",
        "--dtype",
        "float32",
    )
    assert result.exit_code == 0, result.exception
    for line in (r"paged \d+\.\d%, contiguous", "shared: ", "floor ", r"stock, batches of \d+ .*x as fast"):
        assert re.search(line, result.stdout)
    assert re.search(r"a pipeline.*x as fast", result.stdout)
    assert "mixed" not in result.stdout
    assert "DIFFER" not in result.stdout


def test_check_describes_a_supported_model(folder):
    result = run("check", folder)
    assert result.exit_code == 0
    assert re.search(
        r"LlamaForCausalLM.*supported: yes.*kernels: +(Numba|Triton).*[\d,]+ tokens in", result.stdout, re.DOTALL
    )
    assert 0 < float(re.search(r"at most (\S+) from", result.stdout).group(1)) < 1e-3
    assert re.search(r"fused layers: +(Numba|Triton), as they give stock's logits", result.stdout)


def test_check_says_why_layers_are_not_fused(folder, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x.flip(-1))
    assert re.search("fused layers: +the model's own code, as .*has been patched", run("check", folder).stdout)


def test_check_prints_the_program_and_what_it_leaves_to_torch(tmp_path):
    tiny.model(hidden_act="mish").save_pretrained(tmp_path)
    steps = (
        r"model\.layers\.0 and 1 more:.*product: 64 to 64, 32, 32.*attention.*left to torch: mish.*product: 96 to 64"
    )
    assert re.search(steps, run("check", str(tmp_path)).stdout, re.DOTALL)


def test_check_says_why_a_model_is_not_supported(tmp_path):
    tiny.model("openai-gpt").save_pretrained(tmp_path)
    result = run("check", str(tmp_path))
    assert result.exit_code == 1
    assert re.search("supported: no.*attention interface", result.stdout)


def test_check_names_a_default_that_generate_would_refuse(tmp_path):
    model = tiny.model()
    model.generation_config.update(do_sample=True, num_return_sequences=2, cache_implementation="quantized")
    model.save_pretrained(tmp_path)
    result = run("check", str(tmp_path))
    assert result.exit_code == 0
    assert re.search("cache_implementation.*capacity", result.stdout, re.DOTALL)
