import importlib.util
import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import pagedllm
import tiny
from pagedllm.bench import contest, cpu, floor, grpo, overheads, processes, suite, timing, workloads
from pagedllm.bench.contenders import batching, external, ours, stock
from pagedllm.bench.report import Report
from pagedllm.bench.runs import Run
from pagedllm.bench.workloads import Workload
from pagedllm.cli import app


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(floor, "measure", lambda device, dtype: floor.Hardware(1e10, 1e11))
    monkeypatch.setattr(overheads, "occupancy", lambda report: None)
    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")

    def run(flags, named=True):
        places = [*(["--model", str(tmp_path / "model")] * named), "--output", str(tmp_path / "out")]
        result = CliRunner().invoke(
            app, ["bench", *places, *flags.split()], env=dict.fromkeys(("PAGEDLLM_OPENVINO", "PAGEDLLM_VLLM"))
        )
        assert result.exit_code == 0, result.exception
        return result.stdout, json.loads((tmp_path / "out/results.json").read_text())

    return run


def test_flags_choose_workloads_and_peers_and_the_results_are_saved(bench, tmp_path):
    pytest.importorskip("matplotlib")
    _, results = bench(
        "--workload single --workload chat --peer stock --peer openvino --peer invariant --dtype float32"
    )
    found = {
        name: {who: entry["status"] for who, entry in facts["contenders"].items()}
        for name, facts in (results["batches"]["model-float32"] | results["workloads"]).items()
    }
    assert found == {
        "single": {
            "pagedllm": "ran",
            "OpenVINO GenAI": "absent",
            "pagedllm, batch_invariant=False": "ran",
            "stock": "ran",
        },
        "chat": {"pagedllm": "ran", "pagedllm, speculation off": "ran", "OpenVINO GenAI": "absent", "stock": "ran"},
    }
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "batches-model-float32.svg",
        "results.json",
        "text.svg",
    ]
    chart = (tmp_path / "out/batches-model-float32.svg").read_text()
    assert "<!-- stock -->" in chart
    assert "OpenVINO" not in chart


def test_without_matplotlib_it_says_so_and_goes_on(bench, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "matplotlib" else find(name, *a))
    printed, results = bench("--workload single --workload shared --peer none --dtype float32")
    assert printed.count("need matplotlib") == 1
    assert list(results["batches"]["model-float32"]) == ["single", "shared"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has defaults of its own")
def test_by_default_every_peer_runs_the_batches_on_both_models_in_both_dtypes(bench, tmp_path, monkeypatch):
    seen = []

    def record(who):
        def run(model, job, *arguments, **options):
            seen.append((who, Path(model.name_or_path).name, model.dtype))
            return Run(1.1 if who == "openvino" else 1.0, [[0] * length for length in job.answer_lengths])

        return run

    runners = {"ours": (ours, "run"), "stock": (stock, "run"), "batching": (batching, "run")}
    runners |= {"openvino": (external, "openvino"), "vllm": (external, "vllm")}
    for who, place in runners.items():
        monkeypatch.setattr(*place, record(who))
    monkeypatch.setattr(contest, "tidy", lambda: None)
    monkeypatch.setattr(suite.Suite, "_plot", lambda self: None)
    monkeypatch.setattr(cpu, "has_amx", lambda: True)
    monkeypatch.setattr(suite, "SMALL_MODEL", str(tmp_path / "model"))
    monkeypatch.setattr(suite, "LARGER_MODEL", str(shutil.copytree(tmp_path / "model", tmp_path / "larger")))

    _, results = bench("--workload mixed", named=False)

    assert set(seen) == set(itertools.product(runners, ("model", "larger"), (torch.float32, torch.bfloat16)))
    found = {case: batches["mixed"]["target"] for case, batches in results["batches"].items()}
    assert {case: (target["ratio"], target["verdict"]) for case, target in found.items()} == {
        "model-float32": (1.05, "met"),
        "model-bfloat16": (1.4, "missed"),
        "larger-float32": (1.05, "met"),
        "larger-bfloat16": (1.4, "missed"),
    }


def test_grpo_changes_the_adapter_before_each_timed_call(bench, monkeypatch):
    pytest.importorskip("peft")
    calls, generate = [], grpo.Policy._generate

    def watched(policy, backend, length, **settings):
        steps = pagedllm.stats(policy.model).steps
        samples = generate(policy, backend, length, **settings)
        if settings["do_sample"]:
            size = sum(p.abs().sum().item() for name, p in policy.model.named_parameters() if "lora_B" in name)
            calls.append((pagedllm.stats(policy.model).steps > steps, samples.shape, size))
        return samples

    monkeypatch.setattr(grpo.Policy, "_generate", watched)
    monkeypatch.setattr(timing, "tidy", lambda: None)
    monkeypatch.setattr(workloads, "grpo", lambda vocab: Workload("grpo", tiny.prompts(9, 4), [3, 3]))

    found = bench("--workload grpo --repeats 2 --dtype float32")[1]["grpo"]

    paged, shapes, sizes = zip(*calls, strict=True)
    assert paged == (True, True, False, False, True)  # the first warms up
    assert (set(shapes), len(set(sizes))) == ({(16, 3)}, 5)
    assert (found["equal_answers"], found["target"], len(found["stock"])) == (2, 5, 2)


def test_the_draft_workload_runs_a_draft_model(bench, tmp_path, monkeypatch):
    for name in ("SMALL_MODEL", "LARGER_MODEL"):
        monkeypatch.setattr(suite, name, str(tmp_path / "model"))
    on, off = bench("--workload draft")[1]["workloads"]["draft"]["contenders"].values()
    assert on["accepted_tokens"] > 0.9 * on["draft_tokens"] > 0  # it is a copy of the model
    assert (off["draft_tokens"], off["equal_answers"]) == (0, 3)


def test_startup_is_timed_with_empty_caches_and_then_with_the_same_ones(monkeypatch):
    seen = []

    def run_worker(*arguments, **caches):
        seen.append(caches)
        return {"import": 0, "first_token": [9, 3, 2][len(seen) - 1]}

    monkeypatch.setattr(overheads, "run_worker", run_worker)
    overheads.startup(None, 2, report := Report(None))
    assert {state: found["first_token"] for state, found in report.results["startup"].items()} == {
        "cold": 9,
        "cached": 2,
    }
    assert seen == [seen[0]] * 3
    assert seen[0].keys() == {"NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"}


@pytest.mark.slow
@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_first_token_can_be_timed_without_a_checkpoint(device):
    paths = {"PYTHONPATH": ":".join(sys.path)}
    found = processes.run_worker([sys.executable], "first_token.py", tiny.model(device=device), {}, 0, **paths)
    assert found.keys() == {"import", "first_token"}
