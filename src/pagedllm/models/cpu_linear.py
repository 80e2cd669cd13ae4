"""Giving a shadow's linear layers the CPU kernel."""

import functools

import torch
from torch import Tensor, nn

from pagedllm.models.user_code import is_plain
from pagedllm_kernels import DTYPES, cpu

# From this many rows on, a BLAS that has instructions for the dtype is at least as fast.
_BLAS_ROWS = 192


def install(shadow: nn.Module) -> None:
    for module in shadow.modules():
        if isinstance(module, nn.Linear) and suits(module):
            vars(module)["forward"] = functools.partial(_linear, module.weight, module.bias)


def suits(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or not is_plain(module):
        return False
    # A quantised or sharded weight is a subclass, with no plain memory behind it.
    weight = module.weight
    plain = type(weight.data) is Tensor and weight.layout == torch.strided and weight.is_contiguous()
    return plain and weight.dtype in DTYPES and weight.shape[1] % 16 == 0


def blas_is_faster(x: Tensor, dtype: torch.dtype) -> bool:
    return x.numel() >= _BLAS_ROWS * x.shape[-1] and dtype in _blas_dtypes()


@functools.cache
def _blas_dtypes() -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.bfloat16) if torch.cpu._is_amx_tile_supported() else (torch.float32,)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    # One fp32 row is bound by memory either way, and torch gets there with less Python.
    if (dtype == torch.float32 and input.numel() == input.shape[-1]) or blas_is_faster(input, dtype):
        return nn.functional.linear(input, weight, bias)
    output = cpu.linear(input, weight.data)
    return (output if bias is None else output.add_(bias)).to(dtype)
