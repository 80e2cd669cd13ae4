"""A Triton kernel that fails costs speed and one warning, and never the answer."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import architectures
import faults
import tiny
from faults import device  # noqa: F401
from pagedllm import LLM, UnsupportedError
from pagedllm.engine.lifecycle import registry
from pagedllm.models.attach import attach
from pagedllm.options import Options
from pagedllm_kernels import gpu
from pagedllm_kernels.selfcheck import choice, verdicts

# ruff: noqa: F811

EXPERTS, HYBRID = {"family": "mixtral", "num_local_experts": 4}, {"family": "qwen3_5_text"}


def small(device, **changes):
    if changes == HYBRID:
        return architectures.build(changes["family"]).to(device)
    return tiny.model(device=device, num_hidden_layers=1, **changes)


def generate(model):
    """The one warning of two calls that gave stock's tokens, and the attached model."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in ((5, 9), (3,)):
            tiny.assert_paged_is_stock(model, **tiny.padded(tiny.prompts(*lengths), model.device), max_new_tokens=2)
    (warning,) = [str(each.message) for each in caught if "pagedllm" in str(each.message)]
    return warning, registry.attachment(model).engine(model).model


def failed(paged):
    return {each.job: each.kernel for each in paged.choices if each.failed}


@pytest.mark.parametrize(
    ("kernel", "changes", "replacement", "fused", "waiting"),
    [
        ("product", {}, "PyTorch's product", True, set()),
        ("gated product", {}, "PyTorch's product", True, set()),
        ("head", {}, "PyTorch's product", True, set()),
        ("recurrence", HYBRID, "the model's own code", False, set()),
        ("row-wise ops", {}, "the model's own code", False, set()),
        ("sampler", {}, "plain PyTorch", True, {"sample"}),
        ("experts", EXPERTS, "the model's own code", False, set()),
    ],
)
def test_a_kernel_that_miscomputes_is_replaced(device, monkeypatch, kernel, changes, replacement, fused, waiting):
    faults.replace(monkeypatch, kernel, faults.miscompute)
    warning, paged = generate(small(device, **changes))
    assert f"For {kernel} (now {replacement})" in warning
    assert "the reference's" in warning
    assert (failed(paged), paged.fused, paged.kernels.WAITING) == ({kernel: replacement}, fused, waiting)


def test_the_kv_write_is_checked_when_layers_come_to_run_their_own_code(device, monkeypatch):
    for kernel in ("row-wise ops", "KV write"):
        faults.replace(monkeypatch, kernel, faults.miscompute)
    _, paged = generate(small(device))
    assert failed(paged) == {"row-wise ops": "the model's own code", "KV write": "plain PyTorch"}
    assert (paged.fused, paged.kernels.WAITING) == (False, {"write_kv"})


def test_split_attention_gives_way_to_unsplit_attention(device, monkeypatch):
    faults.replace(monkeypatch, "attention", faults.miscompute_when_split)
    _, paged = generate(small(device))
    assert failed(paged) == {"attention": "Triton's unsplit attention"}
    assert (paged.fused, paged.kernels.WAITING) == (True, set())


@pytest.mark.parametrize(
    ("kernel", "replaced", "waiting"),
    [
        ("gated product", {"gated product": "PyTorch's product"}, set()),
        ("attention", {"attention": "plain PyTorch", "unsplit attention": "plain PyTorch"}, {"paged_attention"}),
    ],
)
def test_a_kernel_that_does_not_compile_is_replaced(device, monkeypatch, kernel, replaced, waiting):
    faults.replace(monkeypatch, kernel, faults.fail_to_compile)
    warning, paged = generate(small(device))
    assert f"For {kernel} (now" in warning
    assert "no such instruction" in warning
    assert (failed(paged), paged.kernels.WAITING) == (replaced, waiting)


def test_a_missing_compiler_is_named_and_not_remembered(device, monkeypatch, tmp_path):
    def build_launcher(*_, **__):
        faults.build.compile_module_from_src(f"// {tmp_path}", "launcher")

    with monkeypatch.context() as patch, faults.compiler(None):
        for kernel in faults.PLACES:
            faults.replace(patch, kernel, build_launcher)
        warning, paged = generate(small(device))
    assert warning.count("Triton needs a C compiler") == 1
    assert "Llama" not in warning
    assert paged.kernels_name == "plain PyTorch"
    assert not failed(attach(small(device), Options()))


def test_kernels_that_pass_their_trials_but_not_the_probe_give_way_to_the_reference(device, monkeypatch):
    def in_the_probe(real, query, keys, *args, **named):
        return real(query, keys, *args, **named) * (-1 if len(keys) == 6 else 1)

    faults.replace(monkeypatch, "attention", in_the_probe)
    warning, paged = generate(small(device))
    assert "off stock's" in warning
    assert failed(paged) == {"fused layers": "plain PyTorch", "Triton kernels": "plain PyTorch"}
    assert "paged_attention" in paged.kernels.WAITING


def test_batch_invariance_is_refused_rather_than_lost(device, monkeypatch):
    faults.replace(monkeypatch, "product", faults.miscompute)
    with pytest.raises(UnsupportedError, match=r"batch_invariant.*For product"):
        LLM(small(device), batch_invariant=True)


def trials_of(model, **options):
    with mock.patch.object(choice, "_run", wraps=choice._run) as run:
        paged = attach(model, Options(**options))
    return [call.args[0] for call in run.call_args_list], paged


def test_a_verdict_is_kept_for_its_shape_and_pages(device):
    assert trials_of(small(device))[0]
    assert not trials_of(small(device, seed=1))[0]
    for options, field, value in (({"block_size": 32}, "page_size", 32), ({"kv_cache_dtype": "fp8"}, "fp8", True)):
        trials, paged = trials_of(small(device), **options)
        assert {getattr(trial.shape, field) for trial in trials} == {value}
        assert paged.kernels is gpu
    assert [type(trial).__name__ for trial in trials_of(small(device, intermediate_size=80))[0]] == ["ProductTrial"] * 2


def test_a_wrong_result_is_remembered_until_the_kernels_change(device, monkeypatch):
    with monkeypatch.context() as patch:
        faults.replace(patch, "head", faults.miscompute)
        with pytest.warns(UserWarning, match="For head"):
            attach(small(device), Options())
    with pytest.warns(UserWarning, match="For head"):
        assert not trials_of(small(device))[0]
    monkeypatch.setattr(verdicts, "_source", lambda: "mended")
    assert not failed(attach(small(device), Options()))


def test_a_corrupt_or_unwritable_cache_only_means_checking_again(device, monkeypatch):
    first, _ = trials_of(small(device))
    paths = sorted(verdicts.folder().iterdir())
    for number, path in enumerate(paths):
        path.write_bytes([b"\xff{", b"[]", b'{"lunch": "cold"}', b""][number % 4])
    assert trials_of(small(device))[0] == first
    monkeypatch.setattr(verdicts, "folder", lambda: paths[0] / "under a file")
    trials, paged = trials_of(small(device))
    assert (trials, paged.kernels) == (first, gpu)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "deepseek_v3", "bloom", "llama4_text"])
def test_right_kernels_are_all_chosen_and_the_global_generator_is_untouched(device, name, dtype):
    if device.type == "cpu" and dtype != torch.float16:
        pytest.skip("the interpreter has no bf16, and other tests cover fp32")
    model = (tiny.model(name) if name in tiny.FAMILIES else architectures.build(name)).to(device, dtype)
    state_of = torch.get_rng_state if device.type == "cpu" else torch.cuda.get_rng_state
    state = state_of()
    paged = attach(model, Options())
    assert {each.kernel for each in paged.choices} == {"Triton"}
    assert paged.kernels is gpu
    assert torch.equal(state_of(), state)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"kv_cache_dtype": "fp8", "block_size": 64}, {"batch_invariant": True}], ids=str
)
def test_every_kernel_is_chosen_at_a_real_shape(options):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = small("cuda", vocab_size=32000, initializer_range=0.02, **shape).bfloat16()
    paged = attach(model, Options(**options))
    assert {each.kernel for each in paged.choices} == {"Triton"}
    assert (paged.kernels, paged.fused) == (gpu, True)


RANKS = """
import sys, torch, pagedllm, pagedllm_kernels, faults, pytest, tiny, os
from kernel_cases import load_implementation
from pagedllm.engine.lifecycle import registry
from pagedllm_kernels.selfcheck import verdicts
kernels, _ = load_implementation("triton-interpreted")
pagedllm_kernels.for_device = lambda _: kernels
verdicts.load = verdicts.save = lambda *_: None
if os.environ["RANK"] == "0":
    faults.replace(pytest.MonkeyPatch(), "row-wise ops", faults.fail_to_compile)
    faults.replace(pytest.MonkeyPatch(), "KV write", faults.miscompute)
llm = pagedllm.LLM(sys.argv[1], dtype="float32", **{sys.argv[2]: 2})
rows = tiny.prompts(5)
(output,) = llm.generate(tiny.as_prompts(rows), tiny.greedy(2))
assert output.outputs[0].token_ids == tiny.solo(tiny.model(), rows[0], 2)
(paged,) = [held._verdict.model for held in registry._attachments.values() if held._verdict]
assert (paged.fused, paged.kernels.WAITING) == (False, {"write_kv"}), paged.choices
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton is not interpreted")
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_all_ranks_give_up_a_kernel_that_fails_on_one(tmp_path, monkeypatch, split):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "job.py").write_text(RANKS)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", tmp_path / "job.py", tmp_path, split]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
