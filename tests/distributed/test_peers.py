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
from pagedllm import UnsupportedError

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
