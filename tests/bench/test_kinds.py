"""The workloads that have models of their own, at sizes that take no time."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from pagedllm.bench import contest, floor, overheads, shapes, suite, workloads
from pagedllm.bench.contenders import stock
from pagedllm.bench.settings import Settings
from pagedllm.bench.workloads import Workload

MIXED = Workload("mixed", tiny.prompts(9, 2), [2, 4])
SHRUNKEN = {"vocab_size": tiny.VOCAB, "hidden_size": 64, "initializer_range": 0.2}
KINDS = {
    "moe": {"num_hidden_layers": 1, "num_experts": 8, "moe_intermediate_size": 16},
    "hybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 32}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
}


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    for module in (contest, stock):
        monkeypatch.setattr(module, "tidy", lambda: None)


def shrunken(name):
    config = getattr(shapes, f"small_{name}")()
    config.update(SHRUNKEN | KINDS[name])
    return config


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_runs_on_request_beside_stock_and_its_target(name, monkeypatch, tmp_path, capsys):
    with torch.device("meta"):
        assert 1e8 < AutoModelForCausalLM.from_config(getattr(shapes, f"small_{name}")()).num_parameters() < 2e8
    config = shrunken(name)
    monkeypatch.setattr(shapes, f"small_{name}", lambda: config)
    monkeypatch.setattr(workloads, "standard", lambda vocab: [MIXED])
    monkeypatch.setattr(floor, "measure", lambda device, dtype: floor.Hardware(1e10, 1e11))
    monkeypatch.setattr(overheads, "occupancy", lambda report: None)

    suite.Suite(Settings(workloads=[name], output=tmp_path)).run()

    facts = json.loads((tmp_path / "results.json").read_text())["workloads"][name]
    assert list(facts["contenders"]) == ["pagedllm", "stock"]
    peer = facts["contenders"]["stock"]
    assert peer["equal_answers"] == 2 or torch.cuda.is_available()  # a GPU runs it in bf16
    assert f"2x as fast as stock: {'met' if peer['ratio'] >= 2 else 'missed'}" in capsys.readouterr().out
    assert "floor" not in facts
    assert not Settings().runs(name)


@pytest.mark.parametrize("fastest", ["eager", "grouped_mm"])
def test_stock_runs_with_its_fastest_experts_and_the_model_gets_its_own_back(fastest, monkeypatch):
    model, seen = shapes.build(shrunken("moe"), torch.device("cpu"), torch.float32), set()
    default = model.config._experts_implementation
    monkeypatch.setattr(stock, "_expected_by_size", lambda *_: {2: model.config._experts_implementation != fastest})
    model.register_forward_hook(lambda *_: seen.add(model.config._experts_implementation))

    assert stock.run(model, MIXED, 600).setting == f"{fastest}, batches of 2"
    assert (seen, model.config._experts_implementation) == ({fastest}, default)
