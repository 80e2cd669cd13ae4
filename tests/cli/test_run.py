import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest
from typer.testing import CliRunner

import tiny
from pagedllm.cli import app

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import torch
from transformers import AutoModelForCausalLM
import huggingface_hub.constants, neighbour

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
    for extra in ({}, {}, {"output_attentions": True}):
        print(model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=9, **extra).tolist())
    print(sys.argv[1:], neighbour.WORD, __file__, huggingface_hub.constants.HF_HUB_OFFLINE)
    sys.exit(3)
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return lambda *words, env=None: subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, cwd=tmp_path, env=env
    )


@pytest.fixture
def run(python, monkeypatch):
    """`pagedllm run`, which starts its script beside this process and not in its place. That saves importing torch."""
    done = []
    monkeypatch.setattr(os, "execve", lambda _, command, env: done.append(python(*command[1:], env=env)))

    def run(*words):
        outcome = CliRunner().invoke(app, ["run", *words])
        return done.pop() if done else outcome

    return run


@pytest.mark.parametrize(
    ("words", "cause"), [(("python", "main.py"), "no console script"), (("-tp", "2", "-m", "main"), "every model")]
)
def test_mistakes_are_found_before_the_script_starts(run, words, cause):
    done = run(*words)
    assert done.exit_code in (1, 2)
    assert cause in done.stderr


def test_a_script_runs_unchanged_and_a_report_follows(python, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "main.py").write_text(SCRIPT)
    (tmp_path / "job" / "neighbour.py").write_text("WORD = 'here'")
    words = ("job/main.py", "--help", "-m", "two words", "--", "x")
    plain, paged = python(*words), python("-m", "pagedllm", "run", *words)

    assert (paged.returncode, paged.stdout) == (3, plain.stdout)
    report = r"2 paged, 1 on stock.*\n.*1 on stock: .*output_attentions.*\n.*size was 1\.0.*\n.*not batched.*\n$"
    assert re.search(report, paged.stderr)


def test_a_console_script_can_find_its_own_file(run, tmp_path, monkeypatch):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info" / "METADATA").write_text("Name: tool\nVersion: 1\n")
    (tmp_path / "tool-1.dist-info" / "entry_points.txt").write_text("[console_scripts]\nmy-tool = tool:main\n")
    (tmp_path / "tool.py").write_text("import sys\ndef main():\n    print(*sys.argv)\n    return 4")
    (tmp_path / "my-tool").touch(0o700)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(tmp_path), prepend=os.pathsep)
    done = run("my-tool", "-c", "x")
    assert (done.returncode, done.stdout) == (4, f"{tmp_path / 'my-tool'} -c x\n"), done.stderr


FAMILY = """
import multiprocessing, subprocess, sys

def answer(*_):
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model.generate(torch.tensor([[5, 6, 7]] * 3), max_new_tokens=4, min_new_tokens=4)
    return sys.modules["pagedllm"].stats(model).peak_running

def answer_and_fork():
    answer()
    with multiprocessing.get_context("fork").Pool(1) as pool:  # which kills its worker
        print("at once:", pool.map(answer, [0]))

if __name__ == "__main__" and sys.argv[1:]:
    child = multiprocessing.get_context("spawn").Process(target=answer_and_fork)
    child.start()
elif __name__ == "__main__":
    subprocess.run([sys.executable, __file__, "again"])
    print("torch" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_processes_that_a_script_starts_get_its_options_and_one_report(run, tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    done = run("--max-num-seqs", "2", "-m", "family")
    assert done.stdout == "at once: [2]\nFalse\n", done.stderr[-3000:]
    assert re.findall("calls of generate.*", done.stderr) == ["calls of generate, in 2 processes: 2 paged, 0 on stock."]


def test_lm_eval_gives_the_same_outputs(python, run, tmp_path):
    documents = [{"question": f"What is {n} times {n * 37}?", "answer": "no"} for n in range(8)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, documents)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 20, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "local.yaml").write_text(json.dumps(task))

    def evaluate(name, start):
        options = "--model hf --model_args pretrained=model --device cpu --batch_size 4 --tasks tasks/local.yaml"
        done = start("lm_eval", *options.split(), "--log_samples", "--output_path", name)
        assert done.returncode == 0, done.stderr[-3000:]
        (samples,) = (tmp_path / name).rglob("samples_*.jsonl")
        return [json.loads(line)["resps"] for line in samples.read_text().split("\n") if line], done.stderr

    expected, _ = evaluate("stock", partial(python, "-m"))
    actual, report = evaluate("paged", run)
    assert actual == expected
    assert len({str(answer) for answer in actual}) > 4
    assert "2 paged, 0 on stock" in report
