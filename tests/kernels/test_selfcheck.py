import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.build import compile_module_from_src

import faults
from kernel_cases import load_implementation
from pagedllm_kernels import FP8, DecoderLayer, Experts, Linear, Norm
from pagedllm_kernels.causes import cause_of
from pagedllm_kernels.selfcheck import attention, choice, layer, products, sampler
from pagedllm_kernels.selfcheck.needs import AttentionShape, Logits, Needs
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import Inputs, Judge

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def attended(dtype):
    """With the roundings that the kernel makes, and with only the last."""
    inputs = Inputs(CPU)
    scores, values = inputs.normal(20000, 300, dtype=torch.float32, spread=2), inputs.normal(300, 16, dtype=dtype)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    rounded = weights.to(dtype).float() @ values.float() / weights.sum(-1, keepdim=True)
    return rounded.to(dtype), (scores.double().softmax(-1) @ values.double()).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_passes_and_small_faults_do_not(dtype):
    actual, expected = attended(dtype)
    assert not difference(actual, expected, dtype)
    assert difference(actual * 1.03, expected, dtype)
    for wrong in (torch.nan, torch.inf, actual[7, 3] + 0.3 * actual[7].abs().max()):
        spoiled = actual.clone()
        spoiled[7, 3] = wrong
        assert difference(spoiled, expected, dtype)


def test_fp8_may_round_to_either_neighbour_but_no_further():
    expected = torch.tensor([[1.0, 2.0, 0.0]]).to(FP8)
    assert not difference(torch.tensor([[1.125, 1.875, 2**-9]]).to(FP8), expected, torch.float16)
    assert difference(torch.tensor([[1.25, 2.0, 0.0]]).to(FP8), expected, torch.float16)


def cause_of_building(source):
    with pytest.raises((RuntimeError, OSError, subprocess.CalledProcessError)) as raised:
        compile_module_from_src(source, "launcher")
    return cause_of(raised.value)


def test_a_missing_compiler_is_named(tmp_path):
    for path in (None, tmp_path / "gcc"):
        with faults.compiler(path):
            assert "needs a C compiler" in cause_of_building("int launch;")


def test_missing_python_headers_are_named_only_if_they_are_missing(monkeypatch, tmp_path):
    assert "could not build" in cause_of_building("#error")
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    assert "Python.h" in cause_of_building("#include <Python.h>\n#error")


@pytest.mark.slow
def test_right_kernels_pass_at_the_sizes_that_a_card_gets(monkeypatch):
    load_implementation("triton-interpreted")
    for module in (attention, layer, products, sampler):
        monkeypatch.setattr(module, "is_interpreted", lambda: False)
    inputs, dtype = Inputs(CPU), torch.float16
    square, norm = Linear(inputs.normal(32, 32, dtype=dtype), None), Norm(torch.ones(32, dtype=dtype), 1e-6)
    key = Linear(square.weight[:16], square.weight[0, :16])
    shape = AttentionShape(CPU, dtype, 2, 1, 16, 16, 16, 16, fp8=True)
    needs = Needs(
        attention=[shape],
        own_layers=[shape],
        fused_layers=[(DecoderLayer(norm, square, key, key, square, norm, square, square, square, 16, 0.25), shape)],
        head=square,
        experts=[(Experts(inputs.normal(3, 16, 32, dtype=dtype), None), dtype)],
        logits=Logits(CPU, dtype, 1000),
    )
    judge = Judge()
    for trial in choice._trials(needs):
        trial.run(judge)
    assert judge.faults == {}


@pytest.mark.slow
def test_the_trials_compile_all_that_steps_will_launch_and_say_so_only_once(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).parents[1] / "support" / "rehearsal.py"
    first, second = (
        subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True) for _ in range(2)
    )
    assert first.returncode == 0, first.stderr
    ahead, later = json.loads(first.stdout)
    assert len(ahead) > 10
    assert later == []
    assert f"pagedllm is compiling {len(ahead)} kernels" in first.stderr
    assert (second.returncode, "compiling" in second.stderr) == (0, False)
