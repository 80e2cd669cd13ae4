"""An LLM that starts its own workers. They are real processes, over gloo where there are too few GPUs."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
import torch

import ranks
import tiny
from pagedllm import LLM, BeamSearchParams, EngineError, InvalidRequestError, UnsupportedError
from pagedllm.engine.lifecycle import parallel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="workers inherit a socket")


@pytest.fixture(autouse=True)
def enough_devices(monkeypatch):
    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def workers(llm):
    return llm._attachment.workers


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_a_split_model_answers_as_one_process_and_each_rank_holds_its_share(kind, shards, stages, tmp_path):
    sizes = {"tensor_parallel_size": shards, "pipeline_parallel_size": stages}
    pool = ranks.pool_bytes(kind, shards, stages)
    with LLM(ranks.save(kind, tmp_path), **sizes, kv_cache_memory_bytes=pool, **ranks.SMALL_POOL) as llm:
        ranks.assert_answers_as_one_process(llm, kind)
        assert llm.stats().preemptions > 0
        search = (tiny.prompts(20, 3), BeamSearchParams(2, 4))
        split, whole = (each.beam_search(*search) for each in (llm, LLM(ranks.model(kind))))
        assert [[beam.tokens for beam in x.sequences] for x in split] == [
            [beam.tokens for beam in x.sequences] for x in whole
        ]
        assert llm.reset_prefix_cache()

        share = sum(parameter.nbytes for parameter in ranks.model(kind).parameters()) / (shards * stages)
        for report in workers(llm).ask("report"):
            assert report.weight_bytes == pytest.approx(share, rel=0.04)
            assert report.kv_bytes == pool == llm.stats().kv_bytes / (shards * stages)
            assert report.fused
        layers = llm._calls.engine().model.report
        assert not layers.unfused
        assert all(name.endswith(".sum") for name in layers.in_torch)
        processes = [psutil.Process(process.pid) for process in workers(llm).processes]
        addresses = {connection.laddr.ip for process in processes for connection in process.net_connections()}
        assert addresses == {"127.0.0.1"}
    assert not any(process.is_running() for process in processes)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_a_real_model(sizes):
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Name three rivers.")]
    stock = tiny.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    with LLM(tiny.SMOL, dtype="float32", **sizes) as llm:
        for output in llm.chat(chats, tiny.greedy(8)):
            assert output.outputs[0].token_ids == tiny.solo(stock, output.prompt_token_ids, 8, eos_token_id=None)


@pytest.mark.slow
def test_killing_a_rank_fails_every_caller_and_the_next_call_starts_again(tmp_path):
    with LLM(ranks.save("dense", tmp_path), pipeline_parallel_size=2) as llm, ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(llm.generate, "Hello", tiny.greedy(1000, n=50)) for _ in range(3)]
        tiny.eventually(lambda: llm.stats().running == 150)
        workers(llm).processes[0].kill()
        for call in calls:
            with pytest.raises(EngineError, match="rank 0 was ended by signal 9"):
                call.result(timeout=10)
        (output,) = llm.generate({"prompt_token_ids": [5]}, tiny.greedy(4))
        assert output.outputs[0].token_ids == tiny.solo(ranks.model("dense"), [5], 4)


SCRIPT = """
import sys
from langchain_pagedllm import PagedLLM
llm = PagedLLM(sys.argv[1], tensor_parallel_size=2)
llm.invoke("Hello", max_tokens=2)
print("answered", flush=True)
llm.batch(["Hello"] * 500, max_tokens=500)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_killing_it_leaves_no_worker(tmp_path):
    pytest.importorskip("langchain_core")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", ranks.save("dense", tmp_path / "model")]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as parent:
        assert parent.stdout.readline() == b"answered\n"
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 2

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    tiny.eventually(lambda: time.sleep(0.05) or all(map(gone, children)))


@pytest.mark.parametrize(
    ("family", "arguments", "error", "cause"),
    [
        ("llama", {"tensor_parallel_size": 3}, InvalidRequestError, "Sizes that do: 1, 2, 4"),
        ("llama", {"pipeline_parallel_size": 3}, InvalidRequestError, "from 1 to 2 work"),
        ("gpt2", {"tensor_parallel_size": 2}, UnsupportedError, "no plan for tensor"),
        ("gpt2", {"pipeline_parallel_size": 2}, UnsupportedError, "no plan for pipeline"),
        ("hunyuan_v1_dense", {"tensor_parallel_size": 2}, UnsupportedError, "no plan for tensor"),
        ("hrm_text", {"tensor_parallel_size": 2}, UnsupportedError, "rearranges"),
        ("llama", {"tensor_parallel_size": 2, "batch_invariant": True}, UnsupportedError, "batch_invariant"),
        (
            "llama",
            {"tensor_parallel_size": 2, "model_kwargs": {"quantization_config": {"quant_method": "fp8"}}},
            InvalidRequestError,
            "quantization_config",
        ),
        (
            "llama",
            {"tensor_parallel_size": 2, "model_kwargs": {"device_map": "auto"}},
            InvalidRequestError,
            "device_map",
        ),
    ],
)
def test_what_cannot_work_is_refused_from_the_config_alone(family, arguments, error, cause, tmp_path):
    tiny.model(family, head_dim=16).config.save_pretrained(tmp_path)
    with pytest.raises(error, match=cause):
        LLM(tmp_path, tiny.tokenizer(), **arguments)


def test_more_ranks_than_gpus_are_refused_and_fewer_are_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(
        InvalidRequestError, match=r"need 4 GPUs here, but 3 are visible. Sizes that work alone: 1, 2\."
    ):
        LLM(ranks.save("dense", tmp_path), tensor_parallel_size=4)
    LLM(tmp_path)
    assert sum("using 1 of the 3 visible GPUs" in line for line in caplog.messages) == 1


def test_workers_are_ended_if_the_engine_cannot_start(tmp_path, monkeypatch):
    started = Mock(**{"ask.side_effect": InvalidRequestError("too long")})
    monkeypatch.setattr(parallel, "Workers", lambda *_: started)
    with pytest.raises(InvalidRequestError, match="too long"):
        LLM(ranks.save("dense", tmp_path), tensor_parallel_size=2)
    started.stop.assert_called_once()


def test_a_loaded_model_cannot_be_split():
    with pytest.raises(InvalidRequestError, match="already loaded"):
        LLM(tiny.model(), tensor_parallel_size=2)
