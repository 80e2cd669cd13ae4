"""The experts' Triton kernels compile for real chips, fit them, and compile only once. No GPU is needed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILER = Path(__file__).parents[1] / "support" / "experts_compile.py"
SHARED_KB = {"sm_75": 64, "sm_80": 99, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx942": 64}
# Experts, choices of a token, width, inner width, and whether they are transposed and have biases.
MODELS = {
    "qwen3-30b-a3b": (128, 8, 2048, 768, False),
    "mixtral": (8, 2, 4096, 14336, False),
    "gpt-oss": (32, 4, 2880, 2880, True),
}
TOKENS = (1, 3, 16, 64, 129, 512, 8192)


def test_experts_fit_each_chip_with_one_kernel_for_each_size_of_tile():
    builds = list(itertools.product(SHARED_KB, MODELS))
    dtypes = dict.fromkeys(SHARED_KB, "bfloat16") | {"sm_75": "float16"}
    work = [[chip, dtypes[chip], *MODELS[model], tokens] for chip, model in builds for tokens in TOKENS]
    # This process may be interpreting Triton, which cannot be undone.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    output = subprocess.check_output([sys.executable, COMPILER], input=json.dumps(work), env=environment, text=True)
    steps = iter(json.loads(output))

    for chip, model in builds:
        kernels = [kernel for step in itertools.islice(steps, len(TOKENS)) for kernel in step]
        assert [kernel["name"] for kernel in kernels] == ["sort", "experts"] * 2 * len(TOKENS)
        assert len({kernel["hash"] for kernel in kernels}) == 1 + (1 if chip == "sm_75" else 3), (chip, model)
        assert max(kernel["shared"] for kernel in kernels) <= SHARED_KB[chip] * 1024, (chip, model)
        assert not any(kernel["spilled"] for kernel in kernels), (chip, model)
        if chip == "sm_75":  # Triton has neither tensor cores nor asynchronous copies there
            continue
        for kernel in kernels[1::2]:
            instructions = " ".join(kernel["instructions"])
            assert ("v_mfma" if chip == "gfx942" else "mma") in instructions
            # This form of the asynchronous copy exists only for 16 bytes.
            assert chip == "gfx942" or "cp.async.cg" in instructions
