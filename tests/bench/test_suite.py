import importlib.util
import json
import sys

import pytest
from typer.testing import CliRunner

import tiny
from pagedllm.bench import floor, overheads, processes, suite
from pagedllm.bench.report import Report
from pagedllm.cli import app


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(floor, "measure", lambda device: floor.Hardware(1e10, 1e11))
    monkeypatch.setattr(overheads, "occupancy", lambda report: None)
    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")

    def run(flags):
        places = ["--model", str(tmp_path / "model"), "--output", str(tmp_path / "out")]
        result = CliRunner().invoke(app, ["bench", *places, *flags.split()], env={"PAGEDLLM_OPENVINO": None})
        assert result.exit_code == 0, result.exception
        return result.stdout, json.loads((tmp_path / "out/results.json").read_text())

    return run


def test_flags_choose_workloads_and_peers_and_the_results_are_saved(bench, tmp_path):
    pytest.importorskip("matplotlib")
    _, results = bench("--workload single --workload chat --peer stock --peer openvino --peer invariant")
    found = {
        name: {who: entry["status"] for who, entry in facts["contenders"].items()}
        for name, facts in results["workloads"].items()
    }
    assert found == {
        "single": {"pagedllm": "ran", "OpenVINO GenAI": "absent", "pagedllm, batch_invariant": "ran", "stock": "ran"},
        "chat": {"pagedllm": "ran", "pagedllm, speculation off": "ran", "OpenVINO GenAI": "absent", "stock": "ran"},
    }
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["batches.svg", "results.json", "text.svg"]
    chart = (tmp_path / "out/batches.svg").read_text()
    assert "<!-- stock -->" in chart
    assert "OpenVINO" not in chart


def test_without_matplotlib_it_says_so_and_goes_on(bench, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "matplotlib" else find(name, *a))
    printed, results = bench("--workload single --workload shared --peer none")
    assert printed.count("need matplotlib") == 1
    assert list(results["workloads"]) == ["single", "shared"]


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
