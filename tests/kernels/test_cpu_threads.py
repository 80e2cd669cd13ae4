import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch

import pagedllm_kernels
from pagedllm_kernels.cpu import launches
from pagedllm_kernels.cpu.simd import INT64, pointer
from pagedllm_kernels.cpu.threads import claim

PRODUCT = """
import resource, signal, sys, torch
from pagedllm_kernels import Linear, cpu, reference
assert cpu.__file__.startswith(sys.argv[1])
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
x, part = torch.randn(3, 32), Linear(torch.randn(16, 32), None)
torch.testing.assert_close(cpu.linear(x, part, True), reference.linear(x, part))
"""


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["no folder", "full"])
def test_kernels_compile_where_no_cache_can_be_written(tmp_path, obstacle):
    """Permissions do not stop root. So files stand where the folders would be, or no file may grow."""
    package = tmp_path / "pagedllm_kernels"
    shutil.copytree(Path(pagedllm_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    home = tmp_path / "home"
    if obstacle == "no folder":
        home.touch()
        (package / "cpu" / "__pycache__").touch()
    variables = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    command = [sys.executable, "-B", "-c", PRODUCT, tmp_path, obstacle]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_thread_that_comes_late_enters_no_stage_that_is_over():
    @numba.cfunc(numba.void(numba.types.CPointer(numba.int64)))
    def count(args):  # like the experts' kernel, it does not take its tasks from its own counter
        claim(pointer(args[1], INT64))

    entries = torch.zeros((), dtype=torch.int64)
    table = launches.Launches([[launches.Op(count, (entries.data_ptr(),))]] * 3)._table
    for _ in range(2):
        launches._kernel().ctypes(table.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)))
    assert entries == 3
