"""Child processes that never import torch, and so start at once."""

import json
import os
import subprocess
import sys
import venv

import numpy as np
import pytest

from pagedllm.backend.run import following


@pytest.fixture
def python(tmp_path):
    """One that lacks pagedllm."""
    venv.create(tmp_path / "bare", symlinks=True)

    def run(program, path=""):
        environment = os.environ | {"PYTHONPATH": path}
        following.begin(environment, {})
        command = [tmp_path / "bare" / "bin" / "python", "-c", program]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert not os.path.exists(environment[following.FOLDER])
        return done

    return run


pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="forks")


def test_the_users_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sitecustomize.py").write_text("print('mine')\nWORD = 'kept'")
    done = python("import sys, sitecustomize; print(sitecustomize.WORD, sys.path[1])", str(tmp_path / "mine"))
    assert done.stdout == f"mine\nkept {tmp_path / 'mine'}\n"


def test_a_python_without_pagedllm_runs_as_ever_and_is_named_once(python, tmp_path):
    (tmp_path / "transformers.py").write_text("print('imported')")  # all that matters of it is its name
    done = python("import os, transformers\nif os.fork(): os.wait(); print('done')")
    assert done.stdout.endswith("done\n")
    first, second = done.stderr.splitlines()
    assert "no call of generate" in first
    assert f"could not import pagedllm, and ran on stock: {tmp_path / 'bare'}" in second


@pytest.mark.parametrize("change", ["sys.argv.clear()", "sys.stderr.close()", "sys.stderr = None"])
def test_the_report_bears_what_a_script_does_to_sys(python, change):
    done = python(f"import sys; {change}")
    assert (done.stdout, "Error" in done.stderr) == ("", False)


def test_paths_and_numpys_numbers_reach_a_child(tmp_path):
    environment = {following.FOLDER: str(tmp_path)}
    following.begin(environment, {"max_model_len": np.int64(64), "speculative_config": {"model": tmp_path}})
    expected = {"max_model_len": 64, "speculative_config": {"model": str(tmp_path)}}
    assert json.loads(environment[following.OPTIONS]) == expected
