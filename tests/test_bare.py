"""What must work on a GPU machine that has only torch, transformers and a few more, and can install nothing."""

import re
import subprocess

import pytest

import bare
import tiny

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CALLS = """
import importlib.util, sys, pagedllm, tiny
for name in ("llguidance", "pydantic", "langchain_core", "llama_index", "ray", "bitsandbytes", "torchao", "trl"):
    assert importlib.util.find_spec(name) is None, name
model = tiny.model()
tiny.assert_paged_is_stock(model, **tiny.padded(tiny.prompts(5, 9)), max_new_tokens=4)
llm = pagedllm.LLM(model, tiny.tokenizer())
tiny.assert_logits_are_stocks(llm, model, tiny.prompts(7), 3)
try:
    llm.generate("a", pagedllm.SamplingParams(structured_outputs={"regex": "a+"}))
except pagedllm.UnsupportedError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    python, variables = bare.make(tmp_path_factory.mktemp("bare"))

    def run(*arguments, folder=bare.ROOT, **more):
        command = [python, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=variables | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_generate_and_llm_work_and_a_grammar_names_what_it_lacks(run):
    assert "pip install llguidance" in run("-c", CALLS, folder=bare.ROOT / "tests" / "support")


def test_the_gpu_tests_are_all_collected(run):
    collected = run("-m", "pytest", "-m", "gpu", "--collect-only", "-q")
    assert int(re.search(r"(\d+)/\d+ tests collected", collected)[1]) > 200


def test_the_benchmark_runs(run, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert "1 of 1 answers equal" in run(
        "-m", "pagedllm", "bench", "--model", tmp_path, "--workload", "single", "--peer", "stock", "--dtype", "float32"
    )


def test_a_real_model_gives_stocks_answers_through_the_triton_kernels(run):
    prompts = "What is the capital of France?", "Name a colour."
    arguments = "-m", "pagedllm", "generate", *prompts, "--dtype", "float32", "--max-tokens", 3, "--compare"
    # Without a GPU, conftest.py has set TRITON_INTERPRET.
    output = run(*arguments, PAGEDLLM_KERNELS="triton", OMP_NUM_THREADS="1")
    assert re.search(r"^kernels: +Triton, with fused layers$", output, re.MULTILINE)
    assert "The capital of" in output
    assert "2 of 2 answers are the same" in output
