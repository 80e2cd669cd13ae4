"""Products with adapters and quantised weights compile for real chips, fit them, and compile only once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILER = Path(__file__).parents[1] / "support" / "products_compile.py"
SHARED_KB = {"sm_75": 64, "sm_80": 99, "sm_89": 99, "sm_90": 227, "gfx942": 64}
LORA = [{"rank": 16}]
SEVERAL = [{"rank": 8, "dora": True, "half": True}, {"rank": 128, "number": 1, "bias": True}]
SLOTS = [{"rank": 16, "half": True, "number": number} for number in range(1, 9)]
# Compiling is slow, so each kind, size of tile and chip comes up a few times, and not in every combination.
BUILDS = {
    "sm_75-qlora": ("sm_75", "qkv", "nf4-nested", LORA, 1),
    "sm_75-int8": ("sm_75", "gated", "int8", [], 16),
    "sm_80-lora-prefill": ("sm_80", "gated", "dense", LORA, 2048),
    "sm_80-fp8": ("sm_80", "qkv", "fp8-blocks", [], 1),
    "sm_89-int4-batch": ("sm_89", "down", "int4-zeros", [], 64),
    "sm_89-transposed": ("sm_89", "qkv", "transposed", [], 1),
    "sm_90-qlora-prefill": ("sm_90", "qkv", "nf4-nested", LORA, 2048),
    "sm_90-several": ("sm_90", "down", "dense", SEVERAL, 1),
    "sm_90-slots-prefill": ("sm_90", "qkv", "dense", SLOTS, 2048, False, 0),
    "gfx942-qlora": ("gfx942", "qkv", "nf4", LORA, 1),
    "gfx942-int4-prefill": ("gfx942", "gated", "int4", [], 2048),
}


@pytest.fixture(scope="module")
def launch():
    """A function that gives the figures of a product's kernel. That is all that the product may launch."""
    # This process may be interpreting Triton, which cannot be undone.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(
        [sys.executable, COMPILER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as compiler:

        def launch(*arguments, **options):
            print(json.dumps([arguments, options]), file=compiler.stdin, flush=True)
            answer = compiler.stdout.readline()
            assert answer, "the compiling process died; its traceback is in the captured stderr"
            (kernel,) = json.loads(answer)
            return kernel

        yield launch


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_product_fits_in_shared_memory_and_registers(launch, build):
    kernel = launch(*build)

    assert kernel["shared"] <= SHARED_KB[build[0]] * 1024
    assert not kernel["spilled"]


@pytest.mark.parametrize(
    ("chip", "shape", "kind", "adapters", "most"),
    [
        ("sm_90", "qkv", "dense", LORA, 2.5),
        ("sm_90", "gated", "dense", LORA, 2.5),
        ("sm_90", "down", "int4", [], 5),
        ("sm_90", "gated", "nf4-nested", [], 5.5),
        ("sm_90", "qkv", "int8", [], 6),
        ("sm_80", "qkv", "nf4", [], 5.5),
        ("sm_80", "qkv", "int4", [], 6.5),
    ],
)
def test_one_row_takes_few_instructions_a_weight_and_one_wave(launch, chip, shape, kind, adapters, most):
    """An H100 issues about 18 instructions in the time that it reads a weight in bf16."""
    kernel = launch(chip, shape, kind, adapters, 1, count=True)

    assert kernel["cost"] <= most
    assert not kernel["spilled"]
    # This form of the asynchronous copy exists only for 16 bytes.
    assert any(instruction.startswith("cp.async.cg") for instruction in kernel["instructions"])
    processors, shared_kb = {"sm_80": (108, 164), "sm_90": (132, 228)}[chip]
    # CUDA reserves 1 KB for each program.
    together = min(shared_kb * 1024 // (kernel["shared"] + 1024), 2048 // (kernel["registers"] * kernel["warps"]))
    assert processors <= kernel["programs"] <= together * processors


def test_batches_and_their_adapter_numbers_compile_nothing_new(launch):
    def hashes(counts, **options):
        builds = enumerate(counts)
        return {launch("sm_90", "qkv", "dense", LORA, rows, offset=n, **options)["hash"] for n, rows in builds}

    assert len(hashes([1, 2, 3, 15, 16])) == 1
    assert len(hashes([1, 16, 17, 64, 65, 2048], invariant=True)) == 1
