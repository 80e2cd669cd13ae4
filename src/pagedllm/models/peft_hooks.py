"""What PEFT does to a model for the length of a call: hooks that pass `adapter_names` on, and swapped parameters."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from pagedllm.interrupts import Result, then_surely
from pagedllm.models.user_code import from_library

_ARGUMENTS = {"adapter_names", "alora_offsets"}
_owners: dict[int, object] = {}  # the running call that each hook is for, by its key


def names_adapters(model: nn.Module) -> bool:
    return any("adapter_names" in module._forward_pre_hooks[key].keywords for module, key in _found(model))


def swappers(model: nn.Module) -> list[Any]:
    """The wrappers of `target_parameters`. Each pass puts an adapted parameter in the base layer, and then its own."""
    return [module for module in model.modules() if type(module).__name__ == "ParamWrapper"]


def removing_on_error(model: nn.Module, call: Callable[[], Result]) -> Result:
    """PEFT removes its hooks only if the call returns. After an error, later calls would use that call's adapters.

    PEFT adds them just before the call, so its own are those that no running call has.
    """
    found, token = list(_found(model)), object()

    def claimed() -> Result:
        try:
            for _, key in found:
                _owners.setdefault(key, token)
            return call()
        except BaseException:
            for module, key in found:
                if _owners.get(key, token) is token:
                    module._forward_pre_hooks.pop(key, None)
                    module._forward_pre_hooks_with_kwargs.pop(key, None)
            raise

    return then_surely(claimed, lambda: [_owners.pop(key) for _, key in found if _owners.get(key) is token])


def _found(model: nn.Module) -> Iterator[tuple[Any, int]]:
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, functools.partial) and _ARGUMENTS & hook.keywords.keys() and from_library(hook):
                yield module, key
