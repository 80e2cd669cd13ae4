"""The implementations of the kernels, and the inputs that their tests share."""

import importlib
import os

import numpy as np
import pytest
import torch

CPU = torch.device("cpu")
IMPLEMENTATIONS = ["cpu", "triton-interpreted", pytest.param("triton-gpu", marks=pytest.mark.gpu)]


def load_implementation(name):
    """The kernels and their device. Imported only now, so that Numba and Triton can each be missing."""
    if name == "cpu":
        cpu = importlib.import_module("pagedllm_kernels.cpu")
        if not cpu.SUPPORTED:
            pytest.skip("the Numba kernels do not support this processor")
        return cpu, CPU
    pytest.importorskip("triton")
    if name == "triton-interpreted":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton compiles for the GPU in this process")
        importlib.import_module("pagedllm_kernels.gpu.interpreter").hasten()
        order_interpreters_sums()
    return importlib.import_module("pagedllm_kernels.gpu"), torch.device("cuda") if "gpu" in name else CPU


def order_interpreters_sums():
    """Its `tl.dot` is numpy's BLAS, which on AVX2 rounds equal rows differently by their place in the tile."""
    from triton.runtime import interpreter

    def dot(a, b, d, *_):
        left, right = (np.ascontiguousarray(x.data, d.data.dtype) for x in (a, b))
        assert a.data.dtype.kind == b.data.dtype.kind == "f", "the interpreter holds bf16 and fp8 as integers"
        return interpreter.TensorHandle(np.einsum("...ik,...kj->...ij", left, right) + d.data, d.dtype.scalar)

    interpreter.interpreter_builder.create_dot = dot


def maker(dtype, device):
    """A function that makes random tensors, the same on any device."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, scale=1.0: (scale * torch.randn(shape, generator=generator)).to(device, dtype)


def laid_out(tensor, layout, device):
    """A copy of `tensor`, `[tokens, heads, dim]`, with the named strides. NaN fills any gaps."""
    tokens, heads, dim = tensor.shape

    def buffer(*shape):
        return torch.full(shape, torch.nan, dtype=tensor.dtype, device=device)

    match layout:
        case "contiguous":
            view = buffer(tokens, heads, dim)
        case "heads-first":
            view = buffer(heads, tokens, dim).transpose(0, 1)
        case "fused":  # a slice of one projection's output for query, key and value
            view = buffer(tokens, 3 * heads, dim)[:, heads : 2 * heads]
        case "unaligned":
            view = buffer(tokens, heads, 2 * dim + 1)[:, :, 1::2]
    return view.copy_(tensor)


def int32_views(*tensors, device):
    """Copies of `tensors` that lie end to end in one buffer, starting off any alignment."""
    flat = [torch.tensor([-1]), *(tensor.flatten() for tensor in tensors)]
    views = torch.cat(flat).to(device, torch.int32).split([len(part) for part in flat])
    return [view.view(tensor.shape) for view, tensor in zip(views[1:], tensors, strict=True)]


def nan_filled_cache(kernels, first_page, pages, kv_heads, page_size, key_dim, value_dim, dtype, device):
    """A pool with `pages` of NaN from `first_page` on. Those before are untouched, and so cost no memory.

    As the engine's are, each tensor is a view some pages into a larger buffer.
    """
    caches = []
    for form in kernels.new_cache(first_page + pages, kv_heads, page_size, key_dim, value_dim, dtype, "meta"):
        buffer = torch.empty((1 + len(form)) * form.stride(0), dtype=dtype, device=device)
        buffer[(1 + first_page) * form.stride(0) :] = torch.nan
        caches.append(buffer.as_strided(form.shape, form.stride(), form.stride(0)))
    return tuple(caches)
