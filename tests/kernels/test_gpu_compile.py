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
CHIPS = ["sm_80", "sm_90", "gfx942"]
CONSUMER_CHIPS = ["sm_86", "sm_89", "sm_120"]
# Consumer cards get sm_80's tiles, and have less room than its own 163 KB.
SHARED_LIMIT = {"sm_75": 64 * KB, "sm_90": 227 * KB, "gfx942": 64 * KB}
SHARED_LIMIT |= dict.fromkeys(["sm_80", *CONSUMER_CHIPS], 99 * KB)
# PyTorch's products, and the activation between them.
TORCH = "library", "silu_", "mul_"

LLAMA = {
    "dtype": "bfloat16",
    "heads": 32,
    "kv_heads": 8,
    "head_dim": 128,
    "width": 4096,
    "inner": 14336,
    "vocab": 128256,
}
QWEN = {"dtype": "float16", "heads": 14, "kv_heads": 2, "head_dim": 64, "width": 896, "inner": 4864, "bias": True}
GEMMA = {**LLAMA, "heads": 16, "head_dim": 256, "width": 3584, "softcap": 50.0, "gemma": True}
WIDEST_BF16 = {"dtype": "bfloat16", "heads": 8, "kv_heads": 2, "head_dim": 512}
WIDEST_FP32 = {**LLAMA, **WIDEST_BF16, "dtype": "float32"}
GPT_OSS = {**LLAMA, "heads": 64, "head_dim": 64, "sinks": True}
DEEPSEEK = {**LLAMA, "heads": 128, "kv_heads": 1, "head_dim": 512, "key_dim": 64}
LLAMA_FP8 = {**LLAMA, "fp8": True}
LLAMA_70B = {**LLAMA, "heads": 64, "width": 8192, "inner": 28672}
# Each with its launches in decode.
KINDS = {
    "lora": ({**LLAMA, "rank": 16}, 9),
    "qlora": ({**LLAMA, "rank": 16, "group": 128}, 9),
    "ranks": ({**LLAMA, "ranks": True}, 13),  # two sums of splits, and two calls
    "joined": ({**LLAMA_70B, "joined": True, "turned": 64, "interleaved": True}, 10),
    "widest-norm": ({**LLAMA, "width": 14336, "inner": 1024, "gemma": True}, 9),
    "whole-query-norm": ({**LLAMA, "kv_heads": 32, "olmo": True}, 9),
    "experts": ({**LLAMA, "width": 2048, "inner": 768, "experts": 128, "chosen": 8}, 14),
    "hybrid": ({**LLAMA, "hybrid": (32, 128)}, 16),
}
LLAMA_FP16 = {**LLAMA, "dtype": "float16"}

# Between them, these take every size of tile and every choice between our products and the library's.
STEPS = {
    "one-request": {"query_lengths": [1]},
    "shared-decode": {"query_lengths": [1] * 64, "shared": True},
    "large-decode": {"query_lengths": [1] * 256},
    "prefill": {"query_lengths": [2048]},
    "prefill-beside-decode": {"query_lengths": [2048, 1]},
    "prefill-beside-shared-decode": {"query_lengths": [2048, 1, 1], "shared": True},
}
# Compiling is slow, so only Llama and the other kinds of attention are built for every chip. The widest heads
# have the same tiles on sm_90 as on sm_80, whose limit is the tighter.
BUILDS = {
    **{f"{chip}-llama-{name}": (chip, "decoder", LLAMA, step) for chip in CHIPS for name, step in STEPS.items()},
    **{f"{chip}-llama-head": (chip, "head", LLAMA, {}) for chip in CHIPS},
    **{f"{chip}-llama-fp8": (chip, "decoder", LLAMA_FP8, {}) for chip in CHIPS},
    **{f"{chip}-gpt-oss": (chip, "attention", GPT_OSS, {"window": 128}) for chip in CHIPS},
    **{f"{chip}-deepseek": (chip, "attention", DEEPSEEK, {}) for chip in CHIPS},
    **{f"{chip}-gpt-oss-prefill": (chip, "attention", GPT_OSS, STEPS["prefill"]) for chip in ("sm_80", "sm_90")},
    **{f"{chip}-fp8-prefill": (chip, "attention", LLAMA_FP8, STEPS["prefill"]) for chip in ("sm_80", "sm_89", "sm_90")},
    **{
        f"{chip}-llama-{name}": (chip, "decoder", LLAMA, STEPS[name])
        for chip in CONSUMER_CHIPS
        for name in ("one-request", "shared-decode", "prefill-beside-decode")
    },
    "sm_75-llama": ("sm_75", "decoder", LLAMA_FP16, {}),
    "sm_75-llama-bf16-invariant": ("sm_75", "decoder", LLAMA, {"invariant": True}),
    "sm_75-qwen": ("sm_75", "attention", QWEN, {}),
    "sm_75-gemma": ("sm_75", "attention", {**GEMMA, "dtype": "float16"}, {}),
    "sm_75-widest-fp16": ("sm_75", "attention", {**WIDEST_BF16, "dtype": "float16"}, {}),
    "sm_75-widest-fp32": ("sm_75", "attention", WIDEST_FP32, {}),
    "sm_90-chunks-slopes-fp8": ("sm_90", "attention", {**LLAMA_FP8, "chunked": True, "slopes": True}, {"window": 8192}),
    "sm_90-llama-invariant": ("sm_90", "decoder", LLAMA, {"invariant": True}),
    **{f"sm_90-{name}": ("sm_90", "decoder", layer, {}) for name, (layer, _) in KINDS.items()},
    **{f"gfx942-{name}": ("gfx942", "decoder", KINDS[name][0], {}) for name in ("widest-norm", "experts")},
    "sm_90-gemma": ("sm_90", "decoder", GEMMA, {}),
    "sm_80-qwen": ("sm_80", "decoder", QWEN, {}),
    "sm_80-widest-bf16": ("sm_80", "attention", WIDEST_BF16, {}),
    "sm_80-widest-fp32": ("sm_80", "decoder", WIDEST_FP32, {}),
    "gfx942-widest-fp32": ("gfx942", "attention", WIDEST_FP32, {}),
}


@pytest.fixture(scope="module")
def launches():
    """A function that lists the launches of some work, with the figures of those that are our kernels."""
    # This process may be interpreting Triton, which cannot be undone.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(
        [sys.executable, COMPILER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as compiler:

        def launches(chip, work, layer=LLAMA, **step):
            print(json.dumps([chip, work, layer, step]), file=compiler.stdin, flush=True)
            answer = compiler.stdout.readline()
            assert answer, "the compiling process died; its traceback is in the captured stderr"
            return json.loads(answer)

        yield launches


def named(kernels, *names):
    found = [kernel for kernel in kernels if kernel["name"] in names]
    assert {kernel["name"] for kernel in found} == set(names)
    return found


def hashes(kernels):
    return {kernel["hash"] for kernel in kernels if "hash" in kernel}


def uses(kernel, prefix):
    return any(instruction.startswith(prefix) for instruction in kernel["instructions"])


@pytest.mark.parametrize(("chip", "work", "layer", "step"), BUILDS.values(), ids=BUILDS)
def test_kernels_fit_in_shared_memory_and_registers(launches, chip, work, layer, step):
    kernels = [kernel for kernel in launches(chip, work, layer, **step) if kernel["name"] not in TORCH]

    assert kernels
    assert [(k["name"], k["shared"]) for k in kernels if k["shared"] > SHARED_LIMIT[chip]] == []
    assert [(k["name"], k["spilled"]) for k in kernels if k["spilled"]] == []


@pytest.mark.parametrize(
    ("layer", "step"),
    [*((LLAMA, step) for step in STEPS.values()), (LLAMA, {"invariant": True}), (GEMMA, {})],
    ids=[*STEPS, "invariant", "gemma"],
)
def test_a_layer_takes_at_most_ten_launches_besides_a_long_prompts_merge(launches, layer, step):
    one, two = (len(launches("sm_90", "decoder", layer, layers=count, **step)) for count in (1, 2))

    # Beside a long prompt, query, key and value go to the library one by one, though other requests need the merge.
    lengths = step.get("query_lengths", [1])
    # A norm and attention's plan start the run.
    assert one - 2 == two - one <= 10 + (max(lengths) > 512 and len(lengths) > 1)


@pytest.mark.parametrize(("layer", "count"), KINDS.values(), ids=KINDS)
def test_other_kinds_of_layer_take_few_launches_and_leave_nothing_to_torch(launches, layer, count):
    one, two = (launches("sm_90", "decoder", layer, layers=layers) for layers in (1, 2))

    assert len(two) - len(one) == count
    assert [kernel["name"] for kernel in one if "hash" not in kernel] == ["mul_"] * 2 * ("ranks" in layer)
    assert hashes(launches("sm_90", "decoder", layer, query_lengths=[1, 2])) <= hashes(two)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_layer_with_lora_takes_at_most_twelve_launches(launches, step):
    one, two = (len(launches("sm_90", "decoder", KINDS["lora"][0], layers=count, **step)) for count in (1, 2))

    assert two - one <= 12


def test_a_long_prefill_goes_to_the_library_unless_it_is_invariant(launches):
    usual, invariant = (launches("sm_90", "decoder", **STEPS["prefill"], invariant=flag) for flag in (False, True))

    assert len(named(usual, "library")) == 5
    assert all("hash" in kernel for kernel in invariant)
    assert hashes(invariant) == hashes(launches("sm_90", "decoder", invariant=True))


@pytest.mark.parametrize("step", ["one-request", "prefill"])
def test_a_t4_gives_every_product_to_the_library_unless_it_is_invariant(launches, step):
    usual, invariant = (launches("sm_75", "decoder", LLAMA_FP16, **STEPS[step], invariant=on) for on in (False, True))

    assert len(named(usual, "library")) == 7
    assert not {"project", "gated"} & {kernel["name"] for kernel in usual}
    assert all("hash" in kernel for kernel in invariant)
    # If Triton comes to use this chip's tensor cores, our own kernels should have the products back.
    assert not any(uses(kernel, "mma.") for kernel in named(invariant, "project", "gated"))


def test_one_request_fills_an_h100(launches):
    kernels = launches("sm_90", "decoder")

    for kernel in named(kernels, "project", "gated", "attention"):
        assert kernel["programs"] >= 1.5 * 132
    assert named(kernels, "attention")[0]["programs"] <= 2 * 132


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_a_long_prompt_takes_tiles_of_128_rows(launches, chip):
    (kernel,) = named(launches(chip, "decoder", **STEPS["prefill"]), "attention")

    assert kernel["programs"] == 2048 * LLAMA["heads"] // 128
    assert uses(kernel, "wgmma." if chip == "sm_90" else "mma.")
    assert uses(kernel, "cp.async.cg")


@pytest.mark.parametrize(("chip", "shared_bytes"), [("sm_80", 164 * KB), ("sm_90", 228 * KB)])
def test_two_programs_share_a_multiprocessor_in_decode(launches, chip, shared_bytes):
    for kernel in named(launches(chip, "decoder"), "project", "gated", "attention"):
        # CUDA reserves 1 KB for each program.
        assert 2 * (kernel["shared"] + KB) <= shared_bytes
        assert 2 * kernel["registers"] * 32 * kernel["warps"] <= 64 * KB


@pytest.mark.parametrize(("chip", "product"), [("sm_80", "mma."), ("sm_90", "wgmma."), ("gfx942", "v_mfma")])
def test_half_precision_uses_tensor_cores(launches, chip, product):
    for kernel in named(launches(chip, "decoder", **STEPS["shared-decode"]), "project", "gated", "attention"):
        assert uses(kernel, product)


def test_fp32_is_not_rounded_to_tf32(launches):
    for kernel in named(launches("sm_80", "decoder", WIDEST_FP32), "project", "gated", "attention"):
        assert uses(kernel, "fma.rn.f32")
        assert not uses(kernel, "mma.")


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_weights_and_states_move_sixteen_bytes_at_a_time(launches, chip):
    kernels = launches(chip, "decoder") + launches(chip, "attention")

    for kernel in named(kernels, "project", "gated", "attention"):
        # This form of the asynchronous copy exists only for 16 bytes.
        assert uses(kernel, "cp.async.cg")
        assert not uses(kernel, ("ld.global.b16", "st.global.b16"))
    for kernel in named(kernels, "write_kv", "attention", "rowwise"):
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
        {"query_lengths": [1] * 3, "table_width": 7, "heads_first": False, "shared": True},
        {"query_lengths": [2048], "table_width": 128, "heads_first": False, "window": 4096},
    ],
    ids=["one-token", "decode-16", "shared-decode-3", "long-prefill"],
)
def test_attention_compiles_nothing_for_a_new_batch(launches, chip, step):
    # A long prompt has a second form, with taller tiles.
    known = launches(chip, "attention", query_lengths=[600 if max(step["query_lengths"]) > 512 else 40, 1])

    assert hashes(launches(chip, "attention", **step)) <= hashes(known)


@pytest.mark.parametrize("layer", [GPT_OSS, DEEPSEEK], ids=["gpt-oss", "deepseek"])
def test_other_kinds_of_attention_compile_once_too(launches, layer):
    steps = {}, {"query_lengths": [1], "window": 128}, {"query_lengths": [1] * 16, "shared": True, "heads_first": False}

    assert len({named(launches("sm_90", "attention", layer, **step), "attention")[0]["hash"] for step in steps}) == 1


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_fp8_uses_tensor_cores_and_a_chips_own_conversion(launches, chip):
    (kernel,) = named(launches(chip, "decoder", LLAMA_FP8), "attention")

    assert uses(kernel, "cp.async.cg")
    assert uses(kernel, ("mma.", "wgmma."))
    assert uses(kernel, "cvt.rn.f16x2.e4m3x2") == (chip == "sm_90")


def test_a_model_needs_few_compiled_kernels_whatever_its_batches(launches):
    known = set().union(*(hashes(launches("sm_90", "decoder", **step)) for step in STEPS.values()))
    assert len(known) <= 17  # two are the final norm's

    for requests in (2, 3, 16, 17, 48, 65, 128, 512):
        for length in (1, 4):
            step = {"query_lengths": [length] * requests, "table_width": 512 + requests, "shared": requests % 2}
            assert hashes(launches("sm_90", "decoder", **step)) <= known
    assert hashes(launches("sm_90", "head", rows=16, offset=1)) == hashes(launches("sm_90", "head"))


@pytest.mark.parametrize("work", ["attention", "decoder"])
def test_moving_the_metadata_compiles_nothing(launches, work):
    # At one of these offsets each int32 view is aligned to 16 bytes, which Triton would specialise on.
    first, *others = (hashes(launches("sm_90", work, offset=offset, shared=True)) for offset in range(4))

    assert others == [first] * 3
