"""Making one of the Triton kernels miscompute, or fail to compile."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import build

import pagedllm_kernels
from kernel_cases import IMPLEMENTATIONS, load_implementation
from pagedllm_kernels import gpu
from pagedllm_kernels.gpu import decoder
from pagedllm_kernels.gpu.rowwise.kernel import RowKernel
from pagedllm_kernels.selfcheck import verdicts

# Where the decoder or the engine finds each kernel.
PLACES = {
    "attention": [(gpu, "paged_attention"), (decoder, "paged_attention")],
    "KV write": [(gpu, "write_kv")],
    "product": [(decoder, "project")],
    "gated product": [(decoder, "gated")],
    "row-wise ops": [(RowKernel, "launch")],
    "recurrence": [(decoder, "delta_rule")],
    "head": [(gpu, "linear")],
    "experts": [(gpu, "expert_linear"), (decoder, "expert_linear")],
    "sampler": [(gpu, "sample")],
}


@pytest.fixture(params=IMPLEMENTATIONS[1:])
def device(request, monkeypatch, tmp_path):
    """Models on it get the Triton kernels, and no verdict outlives the test."""
    kernels, device = load_implementation(request.param)
    monkeypatch.setattr(pagedllm_kernels, "for_device", lambda _: kernels)
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "verdicts")
    return device


def replace(monkeypatch, kernel, fault):
    """`fault` is called in its place, with the real one before the arguments."""
    for module, name in PLACES[kernel]:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real, **named: fault(real, *args, **named))


@contextlib.contextmanager
def compiler(path):
    """`CC` names `path`. Without one it is unset, and there is no compiler to be found."""
    # Newer releases of Triton remember what they found.
    forget = getattr(getattr(build, "_find_compiler", None), "cache_clear", lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setenv("CC", str(path)) if path else patch.delenv("CC", raising=False)
        forget()
        try:
            yield
        finally:
            forget()


def miscompute(real, *args, **named):
    result = real(*args, **named)
    if result is None:
        args[3].mul_(1.2)  # the values' cache
    elif (first := result if isinstance(result, torch.Tensor) else result[0]).is_floating_point():
        first.mul_(1.2)
    else:
        first.bitwise_xor_(1)
    return result


def miscompute_when_split(real, *args, **named):
    invariant = named.get("invariant", len(args) > 7 and args[7])
    return real(*args, **named) if invariant else miscompute(real, *args, **named)


def fail_to_compile(real, *args, **named):
    _unfit_kernel[(1,)](next(each for each in args if isinstance(each, torch.Tensor)))


@triton.jit
def _unfit_kernel(x):
    tl.static_assert(False, "no such instruction")
