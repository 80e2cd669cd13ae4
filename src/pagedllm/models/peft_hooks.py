"""The hooks with which PEFT passes one call's `adapter_names` to its layers."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from pagedllm.models.user_code import from_library

_ARGUMENTS = {"adapter_names", "alora_offsets"}


def names_adapters(model: nn.Module) -> bool:
    return any("adapter_names" in module._forward_pre_hooks[key].keywords for module, key in _found(model))


def remove(model: nn.Module) -> None:
    """PEFT removes them only if the call returns. After an error, later calls would use that call's adapters."""
    for module, key in _found(model):
        module._forward_pre_hooks.pop(key, None)
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def _found(model: nn.Module) -> Iterator[tuple[Any, int]]:
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, functools.partial) and _ARGUMENTS & hook.keywords.keys() and from_library(hook):
                yield module, key
