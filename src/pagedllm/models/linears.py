"""Giving a shadow's linear layers to the kernels."""

import functools

import torch
from torch import Tensor, nn

from pagedllm.models import peft_hooks
from pagedllm.models.user_code import is_plain
from pagedllm_kernels import DTYPES, Kernels, Linear


def install(shadow: nn.Module, kernels: Kernels, invariant: bool) -> None:
    # The kernel would keep the weight as it is now. No trial shows that while the adapter is still zero.
    swapped = {wrapper.get_base_layer() for wrapper in peft_hooks.swappers(shadow)}
    for module in shadow.modules():
        if isinstance(module, nn.Linear) and suits(module) and module not in swapped:
            vars(module)["forward"] = functools.partial(_linear, kernels, Linear(module.weight, module.bias), invariant)


def suits(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or not is_plain(module):
        return False
    # A quantised or sharded weight is a subclass, with no plain memory behind it.
    weight = module.weight
    plain = type(weight.data) is Tensor and weight.layout == torch.strided and weight.is_contiguous()
    fits = module.bias is None or (module.bias.dtype == weight.dtype and module.bias.is_contiguous())
    return plain and fits and weight.dtype in DTYPES and weight.shape[1] % 16 == 0


def _linear(kernels: Kernels, part: Linear, invariant: bool, input: Tensor) -> Tensor:
    device = input.device.type
    if torch.is_autocast_enabled(device):
        input = input.to(torch.get_autocast_dtype(device))
    return kernels.linear(input, part, invariant)
