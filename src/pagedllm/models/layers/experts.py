"""Giving a shadow's stacked experts to the kernels, by what transformers' experts interface says of them."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from pagedllm.models import private_names
from pagedllm.models.watching.user_code import forward_slot, from_library, is_plain_or_placed
from pagedllm_kernels import DTYPES, Experts, Kernels

# These all compute the same. Any other is the user's choice of arithmetic.
_STOCK = (None, "auto", "eager", "batched_mm", "grouped_mm")


def install(shadow: nn.Module, kernels: Kernels) -> None:
    for module, up, down in _found(shadow):
        # Of a copy, since a cycle would keep the weights alive after the model is deleted.
        vars(module)[forward_slot(module)] = functools.partial(_forward, kernels, copy.copy(module), up, down)


def parts(shadow: nn.Module) -> list[Experts]:
    """Those that `install` would give to the kernels."""
    return [part for _, up, down in _found(shadow) for part in (up, down)]


def _found(shadow: nn.Module) -> Iterator[tuple[nn.Module, Experts, Experts]]:
    for name, module in shadow.named_modules():
        # PEFT swaps the weights of a `base_layer` for the length of each call.
        if not name.endswith("base_layer") and _is_stock(module):
            up, down = _part(module, "gate_up_proj" if module.has_gate else "up_proj"), _part(module, "down_proj")
            if up and down:
                yield module, up, down


def _is_stock(module: Any) -> bool:
    dispatches = getattr(type(module).forward, "__globals__", None) is vars(moe)
    if not dispatches or not is_plain_or_placed(module):
        return False
    name = private_names.experts_implementation(module.config)
    return name in _STOCK and from_library(moe.ALL_EXPERTS_FUNCTIONS.get(name, type(module).forward))


def _part(module: Any, name: str) -> Experts | None:
    weight = module._parameters.get(name)
    bias: Any = module._parameters.get(f"{name}_bias") if module.has_bias else None
    if not _has_plain_memory(weight) or weight.ndim != 3 or any(size % 16 for size in weight.shape[1:]):
        return None
    part = Experts(weight, bias, module.is_transposed)
    fits = not module.has_bias or (
        _has_plain_memory(bias) and (bias.dtype, bias.shape) == (weight.dtype, part.shape[:2])
    )
    return part if fits else None


def _has_plain_memory(tensor: Any) -> bool:
    """A quantised or sharded weight is a subclass, or has another dtype."""
    plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
    return plain and tensor.dtype in DTYPES and tensor.is_contiguous()


def _forward(
    kernels: Kernels,
    module: Any,
    up: Experts,
    down: Experts,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
    choices = top_k_index.long()
    x = kernels.expert_linear(hidden_states.to(dtype)[:, None], choices, up).flatten(0, 1)
    x = private_names.activate_experts(module, x)
    x = kernels.expert_linear(x.to(dtype).unflatten(0, choices.shape), choices, down)
    x = private_names.normalise_experts(module, x.flatten(0, 1), choices.flatten()).view_as(x)
    return (x * top_k_weights.reshape(*choices.shape, 1)).sum(1).to(hidden_states.dtype)
