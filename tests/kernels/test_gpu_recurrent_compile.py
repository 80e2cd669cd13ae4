"""The recurrent steps' Triton kernels compile for real chips, once, and do not spill. No GPU is needed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILER = Path(__file__).parents[1] / "support" / "recurrent_compile.py"
CHIPS = {"sm_75": "float16", "sm_80": "bfloat16", "sm_90": "bfloat16", "sm_120": "float32", "gfx942": "bfloat16"}
# Heads, the widths of a key and a value, and a head's decays.
LAYERS = {"qwen3.5": (16, 128, 128, 1), "odd": (3, 96, 200, 96)}
STEPS = ([1], [1] * 16, [1, 300, 1])


def test_each_recurrent_step_is_one_launch_of_one_kernel_that_does_not_spill():
    builds = list(itertools.product(CHIPS, LAYERS))
    work = [[chip, CHIPS[chip], *LAYERS[layer], step] for chip, layer in builds for step in STEPS]
    # This process may be interpreting Triton, which cannot be undone.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    output = subprocess.check_output([sys.executable, COMPILER], input=json.dumps(work), env=environment, text=True)
    steps = iter(json.loads(output))

    for build in builds:
        kernels = [kernel for step in itertools.islice(steps, len(STEPS)) for kernel in step]
        assert [kernel["name"] for kernel in kernels] == ["convolve", "delta_rule"] * len(STEPS), build
        assert len({kernel["hash"] for kernel in kernels}) == 2, build
        assert not any(kernel["spilled"] for kernel in kernels), build
