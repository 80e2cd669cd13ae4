"""What PEFT does to a model for the length of a call: hooks that pass `adapter_names` on, and swapped parameters."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from pagedllm.interrupts import Result
from pagedllm.models.user_code import from_library

_ARGUMENTS = {"adapter_names", "alora_offsets"}


def names_adapters(model: nn.Module) -> bool:
    return any("adapter_names" in module._forward_pre_hooks[key].keywords for module, key in _found(model))


def swappers(model: nn.Module) -> list[Any]:
    """The wrappers of `target_parameters`. Each pass puts an adapted parameter in the base layer, and then its own."""
    return [module for module in model.modules() if type(module).__name__ == "ParamWrapper"]


def removing_on_error(model: nn.Module, call: Callable[[], Result]) -> Result:
    """PEFT removes its hooks only if the call returns. After an error, later calls would use that call's adapters."""
    try:
        return call()
    except BaseException:
        _tie_to_handles(model)
        raise


def _tie_to_handles(model: nn.Module) -> None:
    """Have each hook removed when PEFT drops its handle, which it does as the call that added the hook ends.

    Nothing else tells this call's hooks from another thread's. The handles lie in a suspended generator that no
    running frame names, so only the garbage collector can find them.
    """
    modules = {key: module for module, key in _found(model)}
    for handle in gc.get_referrers(RemovableHandle) if modules else ():
        if type(handle) is RemovableHandle and (key := getattr(handle, "id", None)) in modules:
            for hooks in modules[key]._forward_pre_hooks, modules[key]._forward_pre_hooks_with_kwargs:
                weakref.finalize(handle, hooks.pop, key, None)


def _found(model: nn.Module) -> Iterator[tuple[Any, int]]:
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, functools.partial) and _ARGUMENTS & hook.keywords.keys() and from_library(hook):
                yield module, key
