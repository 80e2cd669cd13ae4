"""What PEFT does to a model for the length of a call: hooks that pass `adapter_names` on, and swapped parameters."""

import functools
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from pagedllm.errors import UnsupportedError
from pagedllm.interrupts import Result
from pagedllm.models.adapters import selection
from pagedllm.models.watching.user_code import from_library, passes_adapter_names

_ARGUMENTS = {"adapter_names", "alora_offsets"}


def adapter_names(model: nn.Module) -> Sequence[str] | None:
    """Those of this thread's call. PEFT has repeated them for `num_beams`."""
    if not (before := _names_by_hook(model)):
        return None
    if _is_called_elsewhere(model):
        raise UnsupportedError(
            "Another thread is calling this model, and one of the two calls has adapter_names. PEFT keeps those on the "
            "model, where nothing says whose they are. Put the rows in one call, or use LLM with lora_request."
        )
    # Any that are gone were another thread's. Of several, the last wins, as on stock.
    lasting = before.keys() & _names_by_hook(model).keys()
    return before[max(lasting)] if lasting else None


def _names_by_hook(model: nn.Module) -> dict[int, Sequence[str]]:
    hooks = (pair for _, module in selection.walk(model) for pair in list(module._forward_pre_hooks.items()))
    return {key: hook.keywords["adapter_names"] for key, hook in hooks if passes_adapter_names(hook)}


def _is_called_elsewhere(model: nn.Module) -> bool:
    tops = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    frames = (frame for top in tops for frame, _ in traceback.walk_stack(top))
    calls = (frame for frame in frames if frame.f_code.co_name in ("generate", "forward"))
    owners = (frame.f_locals.get("self") for frame in calls if frame.f_globals.get("__name__") == "peft.peft_model")
    return any(owner is not None and model in owner.modules() for owner in owners)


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
