import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import reciter
import tiny
from isolation import isolation
from pagedllm import EngineError, InvalidRequestError, SamplingParams

JOB = Path(__file__).parent / "support" / "ray_job.py"


@pytest.mark.slow
def test_the_example_keeps_its_engine_full_and_loses_no_row_when_a_replica_dies(tmp_path):
    pytest.importorskip("ray.data")
    with tempfile.TemporaryDirectory() as short:  # for the paths of Ray's sockets
        # Without a cluster config, Ray asks the clouds' metadata addresses about its host.
        (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [*isolation(), sys.executable, JOB, tmp_path]
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        done = subprocess.run(command, env=inherited | settings, capture_output=True, text=True, timeout=600)
    assert "all rows are there once" in done.stdout, done.stderr[-4000:]


@pytest.mark.parametrize(("replicas", "threads"), [(1, 16), (2, 16), (3, 8), (8, 4), (99, 1)])
def test_a_replica_shares_its_node_with_those_that_are_spread_there(replicas, threads):
    stage = pytest.importorskip("pagedllm.ray")
    cluster = {
        "head": ({}, True),
        "small": ({"CPU": 4.0}, True),
        "big": ({"CPU": 16.0}, True),
        "lost": ({"CPU": 8.0}, False),
    }
    nodes = [{"NodeID": name, "Resources": has, "Alive": alive} for name, (has, alive) in cluster.items()]
    assert stage._share_of_cores(nodes, "big", replicas) == threads


def test_a_seed_that_would_repeat_samples_across_replicas_is_refused():
    with pytest.raises(InvalidRequestError, match="every replica would draw the same"):
        pytest.importorskip("pagedllm.ray").generate(None, "model", SamplingParams(temperature=1), seed=0)


@pytest.fixture
def replica(tmp_path):
    stage = pytest.importorskip("pagedllm.ray")
    tiny.model().save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ '!' if 'name' in m }}{% endfor %}"
    return stage._Replica(str(tmp_path), {"tokenizer": tokenizer}, tiny.greedy(2), "prompt", True)


def test_a_message_does_not_get_the_fields_of_other_rows(replica):
    import pyarrow as pa

    message = {"role": "user", "content": "Hi"}
    rows = replica(pa.table({"prompt": [[message], [message | {"name": "Al"}]]}))
    assert rows["prompt_tokens"].to_pylist() == [2, 3]


@pytest.mark.parametrize("prompt", ["Sum?", [{"role": "user", "content": "Sum?"}]])
@pytest.mark.parametrize(("enable_thinking", "reasoning"), [(None, "Two and two."), (False, "")])
def test_reasoning_has_a_column_of_its_own(tmp_path, prompt, enable_thinking, reasoning):
    stage = pytest.importorskip("pagedllm.ray")
    folder = reciter.saved(tmp_path, *reciter.THOUGHT, "Four.")
    replica = stage._Replica(folder, {}, SamplingParams(temperature=0), "prompt", True, enable_thinking=enable_thinking)
    (row,) = replica(stage.pa.table({"prompt": [prompt]})).to_pylist()
    assert (row["generated_reasoning"], row["generated_text"]) == (reasoning, "Four.")


def test_a_row_is_run_again_if_its_workers_were_replaced_under_it(replica, monkeypatch):
    import pyarrow as pa

    def fail_once(prompts):
        monkeypatch.undo()
        return [EngineError("The workers have ended.")]

    monkeypatch.setattr(replica, "_answers", fail_once)
    (row,) = replica(pa.table({"prompt": ["Hi"]})).to_pylist()
    assert (row["error"], row["generated_tokens"]) == (None, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sampling_params": SamplingParams(n=2)}, "n must be 1"),
        ({"replicas": 0}, "replicas"),
        ({"max_seqs": 3}, "no option max_seqs"),
        ({"revision": 3}, "revision must be a string"),
        ({"model": object()}, "hub id"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, cause):
    stage = pytest.importorskip("pagedllm.ray")
    with pytest.raises(InvalidRequestError, match=cause):
        stage.generate(None, **{"model": "name", "sampling_params": SamplingParams(), **arguments})
    assert not stage.ray.is_initialized()


@pytest.mark.parametrize("submitted", [False, True])
def test_the_one_thread_that_a_submitted_job_inherits_is_not_the_users_wish(monkeypatch, submitted):
    stage = pytest.importorskip("pagedllm.ray")
    constants = pytest.importorskip("ray._private.runtime_env.constants")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if submitted:
        monkeypatch.setenv(constants.RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    assert stage._wants_one_thread() != submitted
