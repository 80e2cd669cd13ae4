"""Ranks that the user has started, and models that the user has spread out."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import ranks
import tiny
from isolation import isolation
from pagedllm import LLM, EngineError, UnsupportedError
from pagedllm.distributed import peers
from pagedllm.engine.lifecycle import registry
from pagedllm.step import StepResult

INPUTS = tiny.padded(tiny.prompts(5, 40)) | {"max_new_tokens": 12}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_ranks_under_torchrun_take_the_same_steps(tmp_path):
    for kind in ranks.KINDS:
        ranks.save(kind, tmp_path / kind)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = Path(__file__).parents[1] / "support" / "torchrun_job.py"
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*isolation(), sys.executable, "-m", "torch.distributed.run", *options, job, tmp_path]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert (done.returncode, len(list(tmp_path.glob("done*")))) == (0, 2), done.stderr[-6000:]


@pytest.fixture
def twin(monkeypatch):
    """A group whose other rank says what this one does."""

    def gather(values, value, group):
        values[:] = [value, value]

    monkeypatch.setattr(peers.dist, "new_group", lambda *_, **__: None)
    monkeypatch.setattr(peers.dist, "get_rank", lambda: 1)
    monkeypatch.setattr(peers.dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(peers.dist, "all_gather_object", gather)
    return peers.Peers([0, 1])


def test_a_caller_hears_that_another_rank_has_gone(twin, monkeypatch):
    def gather(*_, **__):
        raise RuntimeError("Connection closed by peer")

    model = tiny.model()
    registry.attachment(model).peers = twin
    llm = LLM(model, tiny.tokenizer())
    stream = llm.stream("Hello", tiny.greedy(3))
    monkeypatch.setattr(peers.dist, "all_gather_object", gather)
    for call in (lambda: next(stream), lambda: llm.generate("Hello")):
        with pytest.raises(EngineError, match="Another rank has ended"):
            call()


def test_a_rank_that_is_ahead_first_carries_out_what_was_agreed(twin):
    host = peers.PeerHost(None, twin)
    assert host.ready(1, idle=False) == 0
    host.share(StepResult)()
    assert [host.ready(2, idle=True) for _ in range(2)] == [1, 2]


def test_new_options_take_effect_however_far_the_engine_has_got(twin):
    model = tiny.model()
    held = registry.attachment(model)
    held.peers = twin
    stream = LLM(model, tiny.tokenizer()).stream("Hello", tiny.greedy(200))
    next(stream)
    held.options.give({"max_num_seqs": 3})
    assert held.engine(model).options.max_num_seqs == 3
    assert held.stats().generated_tokens == 200


def spread(folder, first, second, **more):
    tiny.model().save_pretrained(folder)
    places = {"model.embed_tokens": first, "model.rotary_emb": first, "model.layers.0": first}
    places |= {"model.layers.1": second, "model.norm": second, "lm_head": second}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, **more)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("beams", [1, 3])
def test_a_model_on_two_gpus(beams, tmp_path):
    inputs = {name: value.cuda() if torch.is_tensor(value) else value for name, value in INPUTS.items()}
    tiny.assert_paged_is_stock(spread(tmp_path, 0, 1), **inputs, num_beams=beams)


def test_a_model_with_accelerates_hooks(tmp_path):
    from accelerate import dispatch_model

    model = tiny.model()
    tiny.assert_paged_is_stock(dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True), **INPUTS)


def test_an_offloaded_layer_is_refused_by_name(tmp_path):
    model = spread(tmp_path, "cpu", "disk", offload_folder=tmp_path / "offload")
    with pytest.raises(UnsupportedError, match=r"model\.layers\.1.*offloaded"):
        model.generate(**INPUTS, backend="paged")
