"""Giving a shadow's linear layers to the kernels, whichever library holds their weights."""

import copy
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.adapters import selection
from pagedllm.models.adapters.own_code import Adapted, numbers_for
from pagedllm.models.readers import bitsandbytes, compressed_tensors, dense, peft, torchao
from pagedllm.models.readers.common import Reading
from pagedllm.models.watching import peft_hooks
from pagedllm.models.watching.user_code import forward_slot, hooks, is_plain_or_placed
from pagedllm_kernels import Adapter, Kernels, Linear


def read(module: nn.Module) -> Linear | None:
    """The weights of a shadow's module, if `Kernels.linear` does with them all that a call of it would do."""
    reading = _read(module)
    return None if reading is None else reading.part


def install(shadow: nn.Module, kernels: Kernels, invariant: bool) -> None:
    """Make each outermost module that can be read call `kernels.linear`."""
    # The kernel would keep the weight as it is now. No trial shows that while the adapter is still zero.
    _install(shadow, kernels, invariant, {wrapper.get_base_layer() for wrapper in peft_hooks.swappers(shadow)})


def adapt(module: Any, adapters: tuple[Adapter, ...], in_head: bool) -> None:
    """Give a shadow's linear these, for the rows with their numbers, in place of any that PEFT would apply."""
    slot, wraps = forward_slot(module), selection.is_layer(module)
    # Of a copy, since a cycle would keep the weights alive after the model is deleted.
    base = module.base_layer if wraps else getattr(copy.copy(module), slot)
    if (reading := _read(module.base_layer if wraps else module)) is not None:
        reading = reading._replace(part=reading.part._replace(adapters=adapters), by_row=True, in_head=in_head)
    vars(module)[slot] = Adapted(base, adapters, in_head, reading, is_plain_or_placed(module))


def _install(module: nn.Module, kernels: Kernels, invariant: bool, swapped: Collection[nn.Module]) -> None:
    if module not in swapped and (reading := _read(module)) is not None:
        vars(module)[forward_slot(module)] = functools.partial(_linear, kernels, reading, invariant)
        return
    for child in module.children():
        _install(child, kernels, invariant, swapped)


def _read(module: Any) -> Reading | None:
    installed = vars(module).get(forward_slot(module))
    if isinstance(installed, functools.partial) and installed.func is _linear:
        return None if hooks(module) else installed.args[1]
    if isinstance(installed, Adapted):
        return None if hooks(module) else installed.reading
    if not is_plain_or_placed(module):
        return None
    base = dense.read(module) or torchao.read(module) or bitsandbytes.read(module) or compressed_tensors.read(module)
    return base or peft.read(module, _read)


def _linear(kernels: Kernels, reading: Reading, invariant: bool, *args: Tensor, **named: Tensor) -> Tensor:
    (x,) = *args, *named.values()  # each library has its own name for it
    device = x.device.type
    if reading.autocasts and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    return kernels.linear(x, reading.part, invariant, numbers_for(x, reading.in_head) if reading.by_row else None)
