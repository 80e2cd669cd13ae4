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
from handmade import Layers
from kernel_cases import load_implementation, maker
from pagedllm_kernels import FP8, Experts, Linear
from pagedllm_kernels.causes import cause_of
from pagedllm_kernels.program import Call
from pagedllm_kernels.selfcheck import attention, choice, products, program, sampler
from pagedllm_kernels.selfcheck.needs import AttentionShape, Logits, Needs, StateForm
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


def test_equal_layers_share_their_trials_and_no_trial_runs_a_call():
    load_implementation("triton-interpreted")

    def trials(layers):
        shape = {"width": 32, "inner": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "ranks": True}
        made = Layers(shape, maker(torch.float32, CPU), torch.float32).build([None] * layers)
        steps = [each._replace(function=calls.append) if isinstance(each, Call) else each for each in made.steps]
        attention = [AttentionShape(CPU, torch.float32, 2, 1, 16, 16, 16, 16)]
        return set(program.trials_of(made._replace(steps=tuple(steps)), Needs(attention=attention)))

    judge, calls = Judge(), []
    for trial in trials(2):
        trial.run(judge)
    assert (judge.faults, calls) == ({}, [])
    assert trials(2) == trials(5)


@pytest.mark.slow
def test_right_kernels_pass_at_the_sizes_that_a_card_gets(monkeypatch):
    load_implementation("triton-interpreted")
    for module in (attention, products, program, sampler):
        monkeypatch.setattr(module, "is_interpreted", lambda: False)
    inputs, dtype = Inputs(CPU), torch.float16
    square = Linear(inputs.normal(32, 32, dtype=dtype), None)
    dense = {"width": 32, "inner": 32, "heads": 2, "kv_heads": 1, "head_dim": 16}
    kinds = dense, {**dense, "hybrid": (2, 16), "experts": 3, "chosen": 2}
    made = [Layers(kind, maker(dtype, CPU), dtype) for kind in kinds]
    shape = AttentionShape(CPU, dtype, 2, 1, 16, 16, 16, 16, fp8=True)
    needs = Needs(
        attention=[shape],
        own_layers=[shape],
        programs=[each.build([None]) for each in made],
        states={name: StateForm(*form) for name, form in made[1].states.items()},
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
