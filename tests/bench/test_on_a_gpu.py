"""The benchmark's GPU workloads and a streaming chat, at default settings, with a tiny model on the stand-in."""

import asyncio
import contextlib
import importlib.util
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import pagedllm
import tiny
from pagedllm import LLM, SamplingParams
from pagedllm.bench import floor, shapes, workloads
from pagedllm.bench.contenders import ours
from pagedllm.bench.settings import Settings
from pagedllm.bench.suite import Suite
from pagedllm.engine.lifecycle import registry
from watched_graphs import watched

GB = 2**30
WORKLOADS = {
    job.name: job for job in workloads.gpu_large_model(tiny.VOCAB) + workloads.gpu_small_model(tiny.VOCAB, 2**20)
}


@pytest.fixture
def seen():
    with watched("cpu", total=GB) as seen:
        yield seen


@pytest.fixture
def model():
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny.model(max_position_embeddings=8192, **small)


@contextlib.contextmanager
def at_full_speed(seen, model):
    assert registry.attachment(model).engine(model).model.fused
    recorded = seen.recorded
    seen.card.waits.clear()
    yield
    assert seen.replayed_decodes >= 0.99 * seen.decodes > 20
    assert (seen.recorded, seen.card.waits) == (recorded, [])


@pytest.mark.slow
@pytest.mark.parametrize("speculation", [{}, {"speculative_config": None}], ids=["default", "as-benchmarked"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_replays_its_decode_steps_and_never_waits(name, speculation, seen, model):
    llm, job = LLM(model, **speculation), WORKLOADS[name]
    with at_full_speed(seen, model):
        if job.arrivals is None:
            run = ours._in_waves(llm, job)
        else:
            run = asyncio.run(ours._arriving(llm, replace(job, arrivals=[due / 4 for due in job.arrivals])))
    assert list(map(len, run.answers)) == job.answer_lengths
    assert run.answers[0][:8] == tiny.solo(model, job.prompts[0], 8)


def test_a_streaming_chat_replays_every_step(seen, model):
    pagedllm.enable(model)
    history = []
    with at_full_speed(seen, model), seen.all_replayed():
        for turn in tiny.prompts(40, 9, 150, 23):
            asked = tiny.padded([history + turn])
            history = model.generate(**asked, max_new_tokens=30, do_sample=True, streamer=tiny.Recorder())[0].tolist()
        chat = LLM(model).stream({"prompt_token_ids": history}, SamplingParams(top_p=0.9, max_tokens=60))
        assert sum(len(delta.outputs[0].token_ids) for delta in chat) == 60


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"min_tokens": 30, "stop_token_ids": [*range(3, 250)]},
        {"logprobs": 2},
    ],
    ids=["penalties", "min_tokens", "logprobs"],
)
def test_each_step_is_queued_before_the_last_has_ended(settings, seen, model):
    llm = LLM(model, speculative_config=None)
    params = SamplingParams(top_p=0.9, max_tokens=30, **settings)
    with at_full_speed(seen, model):
        stalls = seen.card.stalls
        outputs = llm.generate(tiny.as_prompts(tiny.prompts(9, 20, 4)), params)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [30] * 3
    assert seen.card.stalls - stalls == 1  # the last


@pytest.mark.parametrize(
    ("room", "llama", "requests"),
    [(78, "Llama-3-8B", 256), (23, "Llama-3-8B", 128), (14.5, "Llama-3.2-3B", 64), (7, "Llama-3.2-1B", 32)],
)
def test_the_shapes_fit_the_card(room, llama, requests):
    assert shapes.largest_llama(int(room * GB), torch.bfloat16)[0] == llama
    mixed, _ = workloads.gpu_small_model(9, shapes.pool_tokens(shapes.qwen3_0_6b(), int(room * GB), torch.bfloat16))
    assert len(mixed.prompts) == requests


@pytest.fixture
def on_a_t4(seen, model):
    def build(config, device, dtype, real=shapes.build):
        return real(model.config if device.type == "cpu" else config, device, dtype)

    with (
        mock.patch.multiple(
            torch.cuda, is_bf16_supported=lambda including_emulation: False, get_device_name=lambda: "T4"
        ),
        mock.patch.object(floor, "measure", return_value=floor.Hardware(3e11, 6e13)),
        mock.patch.object(shapes, "build", build),
        mock.patch.object(
            workloads, "gpu_large_model", return_value=[replace(WORKLOADS["single"], answer_lengths=[9])]
        ),
    ):
        yield


def test_the_benchmark_runs_on_a_card_without_bf16(on_a_t4, capsys):
    Suite(Settings(workloads=["single"], peers=["streamer", "invariant"])).run()
    printed = capsys.readouterr().out
    assert "single: Llama-3.2-1B shape, float16" in printed
    assert re.search("with a streamer.*1 of 1 answers equal", printed)
    assert re.search("batch_invariant=True.*as fast", printed)


@pytest.mark.slow
def test_layers_times_an_adapter_on_the_large_shape_and_reports_a_missing_library(on_a_t4, monkeypatch, capsys):
    pytest.importorskip("peft")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "bitsandbytes" else find(name, *a)
    )
    Suite(Settings(workloads=["layers"], dtypes=["float32"])).run()
    printed = capsys.readouterr().out
    assert "layers: Llama-3.2-1B shape, random weights, float32" in printed
    assert re.search(r"LoRA .*x Llama's time, target 1.15x: .*answer equal", printed)
    assert re.search("NF4 +absent: bitsandbytes is not installed", printed)
