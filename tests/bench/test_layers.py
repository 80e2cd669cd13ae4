"""The `layers` workload and its models, at sizes that take no time."""

import json
from dataclasses import replace

import pytest
import torch

from pagedllm.bench import layer_kinds, layers, targets, timing
from pagedllm.bench.contenders import ours
from pagedllm.bench.layer_kinds import BUILDERS, Size
from pagedllm.bench.report import Report
from pagedllm.bench.runs import Run
from pagedllm.bench.settings import Settings

SMALL = Size(layers=4, width=192)
LIBRARIES = {"LoRA": "peft", "int8": "torchao", "NF4": "bitsandbytes"}


@pytest.fixture
def compare(monkeypatch, tmp_path):
    monkeypatch.setattr(layers, "JOB", replace(layers.JOB, answer_lengths=[4]))
    for module in (layers, timing):
        monkeypatch.setattr(module, "tidy", lambda: None)

    def run(names, **settings):
        layers.on_a_cpu(SMALL, Settings(**settings), Report(tmp_path), names)
        return json.loads((tmp_path / "results.json").read_text())["layers"]["kinds"]

    return run


def active_weights(model):
    config = model.config
    share = config.num_experts_per_tok / config.num_experts if config.model_type == "qwen3_moe" else 1
    return sum(p.numel() * (share if ".experts." in name else 1) for name, p in model.named_parameters())


def test_a_token_reads_as_many_weights_on_each_kind_as_on_llama(monkeypatch):
    monkeypatch.setattr(layer_kinds, "default_device", lambda: torch.device("meta"))
    assert BUILDERS.keys() == {"Llama", *targets.LAYERS}
    found = {name: active_weights(BUILDERS[name](Size())) for name in BUILDERS.keys() - LIBRARIES.keys()}
    assert found == pytest.approx(dict.fromkeys(found, 77.1e6), rel=0.005)


def test_every_linear_gets_an_adapter_that_acts_and_the_llama_gets_none():
    pytest.importorskip("peft")
    llama = layer_kinds.llama(SMALL)
    weights = dict(layer_kinds.with_lora(llama).named_parameters())
    ups = [weight for name, weight in weights.items() if "lora_B" in name]
    assert [(up.shape[1], bool(up.any())) for up in ups] == [(16, True)] * 7 * SMALL.layers
    assert {*map(id, llama.parameters())} == {id(weight) for name, weight in weights.items() if "lora" not in name}


@pytest.mark.parametrize(("name", "weight"), [("int8", "Int8Tensor"), ("NF4", "Params4bit")])
def test_the_layers_are_quantised(name, weight):
    pytest.importorskip(LIBRARIES[name], exc_type=ImportError)
    modules = BUILDERS[name](SMALL).model.layers.modules()
    found = [type(module.weight).__name__ for module in modules if isinstance(module, torch.nn.Linear)]
    assert found == [weight] * 7 * SMALL.layers


@pytest.mark.slow
def test_every_kind_runs_and_gives_stocks_answer(compare, monkeypatch):
    for library in LIBRARIES.values():
        pytest.importorskip(library, exc_type=ImportError)
    monkeypatch.setattr(layers, "_LEAST_ROUNDS", 1)
    found = compare(targets.LAYERS)
    assert {name: entry.get("reason") or entry["stock"]["equal"] for name, entry in found.items()} == dict.fromkeys(
        BUILDERS, True
    )


def test_a_steady_drift_cancels_and_a_wrong_answer_and_a_failure_are_reported(compare, monkeypatch, capsys):
    order = []

    def run(model, job):
        order.append(model.config.model_type)
        return Run((1.2 if order[-1] == "phi3" else 1) * 1.1 ** len(order), [[-1] * 4])

    monkeypatch.setattr(ours, "run", run)
    monkeypatch.setitem(BUILDERS, "OLMo 2", lambda size: 1 / 0)

    found = compare(["OLMo 2", "Phi-3"])

    assert order == ["llama", "llama", "phi3", "phi3", "llama"]
    assert (found["Phi-3"]["ratio"], found["Phi-3"]["verdict"]) == (pytest.approx(1.2, rel=0.01), "missed")
    assert found["OLMo 2"]["status"] == "failed"
    assert "answer DIFFERS after 0 tokens" in capsys.readouterr().out
