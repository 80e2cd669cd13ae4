import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from isolation import isolation
from pagedllm import InvalidRequestError, SamplingParams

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
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert "all rows are there once" in done.stdout, done.stderr[-4000:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sampling_params": SamplingParams(n=2)}, "n must be 1"),
        ({"replicas": 0}, "replicas"),
        ({"max_seqs": 3}, "no option max_seqs"),
        ({"model": object()}, "hub id"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, cause):
    stage = pytest.importorskip("pagedllm.ray")
    with pytest.raises(InvalidRequestError, match=cause):
        stage.generate(None, **{"model": "name", "sampling_params": SamplingParams(), **arguments})
    assert not stage.ray.is_initialized()
