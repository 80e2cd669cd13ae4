"""The Triton kernels compile for real chips, fit them, and compile only once. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

COMPILER = Path(__file__).parents[1] / "support" / "triton_compile.py"
KB = 1024
# Consumer cards get sm_80's tiles, and have less room than its own 163 KB.
SHARED_LIMIT = {"sm_80": 99 * KB, "sm_90": 227 * KB, "gfx942": 64 * KB}
CHIPS = list(SHARED_LIMIT)

LAYERS = {
    "llama-3-8b": {"dtype": "bfloat16", "heads": 32, "kv_heads": 8, "key_dim": 128},
    "qwen-2.5-0.5b": {"dtype": "float16", "heads": 14, "kv_heads": 2, "key_dim": 64},
    "gemma-2-9b": {"dtype": "bfloat16", "heads": 16, "kv_heads": 8, "key_dim": 256, "softcap": 50.0},
    "widest-bf16": {"dtype": "bfloat16", "heads": 8, "kv_heads": 2, "key_dim": 512},
    "widest-fp32": {"dtype": "float32", "heads": 8, "kv_heads": 2, "key_dim": 512},
}
# The widest heads have the same tiles on sm_90 as on sm_80, whose limit is the tighter.
BUILDS = [(chip, name) for chip in CHIPS for name in LAYERS if chip != "sm_90" or "widest" not in name]


@pytest.fixture(scope="module")
def compile_step():
    """A function that gives the figures of the kernels that a step launches: write_kv's, then attention's."""
    # This process may be interpreting Triton, which cannot be undone.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(
        [sys.executable, COMPILER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as compiler:

        def compile_step(chip, layer, **step):
            print(json.dumps([chip, LAYERS[layer], step]), file=compiler.stdin, flush=True)
            answer = compiler.stdout.readline()
            assert answer, "the compiling process died; its traceback is in the captured stderr"
            write_kv, attention = json.loads(answer)
            return write_kv, attention

        yield compile_step


def uses(kernel, prefix):
    return any(instruction.startswith(prefix) for instruction in kernel["instructions"])


@pytest.mark.parametrize(("chip", "layer"), BUILDS)
def test_kernels_fit_in_shared_memory_and_registers(compile_step, chip, layer):
    for kernel in compile_step(chip, layer):
        assert kernel["shared"] <= SHARED_LIMIT[chip]
        assert kernel["spilled"] == 0


@pytest.mark.parametrize(("chip", "shared_bytes"), [("sm_80", 164 * KB), ("sm_90", 228 * KB)])
def test_two_attention_programs_share_a_multiprocessor(compile_step, chip, shared_bytes):
    _, attention = compile_step(chip, "llama-3-8b")

    # CUDA reserves 1 KB for each program.
    assert 2 * (attention["shared"] + KB) <= shared_bytes
    assert 2 * attention["registers"] * 32 * attention["warps"] <= 64 * KB


@pytest.mark.parametrize(("chip", "product"), [("sm_80", "mma."), ("sm_90", "wgmma."), ("gfx942", "v_mfma")])
def test_half_precision_uses_tensor_cores(compile_step, chip, product):
    _, attention = compile_step(chip, "llama-3-8b")

    assert uses(attention, product)


def test_fp32_is_not_rounded_to_tf32(compile_step):
    _, attention = compile_step("sm_80", "widest-fp32")

    assert uses(attention, "fma.rn.f32")
    assert not uses(attention, "mma.")


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_states_move_sixteen_bytes_at_a_time(compile_step, chip):
    write_kv, attention = compile_step(chip, "llama-3-8b")

    # This form of the asynchronous copy exists only for 16 bytes.
    assert uses(attention, "cp.async.cg")
    for kernel in write_kv, attention:
        assert uses(kernel, "ld.global.v4")
        assert uses(kernel, "st.global.v4")
        assert not uses(kernel, ("ld.global.b16", "st.global.b16"))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "step",
    [
        # Triton would specialise on an integer that is 1 or a multiple of 16.
        {"query_lengths": [1], "table_width": 1},
        {"query_lengths": [1] * 16, "table_width": 16, "window": 1},
        {"query_lengths": [1] * 3, "table_width": 7, "heads_first": False},
        {"query_lengths": [2048], "table_width": 128, "heads_first": False, "window": 4096},
    ],
    ids=["one-token", "decode-16", "decode-3", "long-prefill"],
)
def test_a_new_batch_compiles_nothing(compile_step, chip, step):
    first = compile_step(chip, "llama-3-8b")

    later = compile_step(chip, "llama-3-8b", **step)

    assert [kernel["hash"] for kernel in later] == [kernel["hash"] for kernel in first]


def test_moving_the_metadata_compiles_nothing(compile_step):
    # At one of these offsets each int32 view is aligned to 16 bytes, which Triton would specialise on.
    steps = [compile_step("sm_90", "llama-3-8b", offset=offset) for offset in range(4)]

    assert len({(write_kv["hash"], attention["hash"]) for write_kv, attention in steps}) == 1
