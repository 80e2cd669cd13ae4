"""Telling a library's code from the user's, in one module or function. `survey.py` does it for a whole model."""

import functools
from collections.abc import Mapping
from types import BuiltinFunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

from pagedllm.models import private_names

# What these compute follows from the modules' weights and plain attributes. The last holds checkpoints' own code.
_LIBRARIES = {
    "accelerate",
    "bitsandbytes",
    "kernels",
    "pagedllm",
    "peft",
    "torch",
    "torchao",
    "transformers",
    "transformers_modules",
    "trl",
}
# A quantised linear's forward, and what unpacking a model involves. The library's other hooks change attention.
_COMPRESSED_TENSORS = (
    "compressed_tensors.quantization.lifecycle.forward",
    "compressed_tensors.offload.module",
    "compressed_tensors.compressors.model_compressors.model_compressor",
)
CALLS = ("__call__", "_call_impl", "forward")  # the methods that a call of a module goes through


def hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks that a call of `module`'s twin would run, by their keys."""
    return hooks_in(vars(module))


def hooks_in(attributes: Mapping[str, Any]) -> dict[int, Any]:
    found = {
        **torch_modules._global_forward_pre_hooks,
        **torch_modules._global_forward_hooks,
        **attributes["_forward_pre_hooks"],
        **attributes["_forward_hooks"],
    }
    return found and {key: hook for key, hook in found.items() if not is_dropped(hook)}


def is_dropped(hook: Any) -> bool:
    """Whether a shadow goes without this hook, which a library has added for the sake of one call, or of training."""
    return private_names.is_idle_hook(hook) or passes_adapter_names(hook)


def passes_adapter_names(hook: Any) -> bool:
    return isinstance(hook, functools.partial) and "adapter_names" in hook.keywords and from_library(hook)


def is_plain(module: nn.Module) -> bool:
    """Whether calling this one module runs a library's `forward` and nothing else."""
    return "forward" not in vars(module) and not hooks(module) and not users_calls(type(module))


def is_plain_or_placed(module: Any) -> bool:
    """As `is_plain`, but a `device_map` may have given it accelerate's wrapper, which only moves its inputs."""
    if (hook := vars(module).get("_hf_hook")) is None:
        return is_plain(module)
    placed = type(hook).__name__ == "AlignDevicesHook" and not hook.offload
    own = getattr(module._old_forward, "__func__", None) is type(module).forward
    wrapped = placed and own and from_library(hook) and from_library(module.forward)
    return wrapped and not hooks(module) and not users_calls(type(module))


def users_calls(kind: type) -> list[str]:
    """Those of its `CALLS` that are no library's."""
    return [name for name in CALLS if not from_library(getattr(kind, name))]


def forward_slot(module: nn.Module) -> str:
    """Where a `forward` of ours goes. accelerate's wrapper calls the method that it has put aside."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def is_stock(module: nn.Module, name: str) -> bool:
    """Whether it is of transformers' own class of that name."""
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def from_library(code: Any) -> bool:
    code = getattr(code, "__func__", code)
    # A wrapper takes the __module__ of what it wraps, so look at where each layer was written.
    inner = code.func if isinstance(code, functools.partial) else getattr(code, "__wrapped__", None)
    home = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
    # Python's own wrappers, such as a partial, a cache or a static method, only pass the call on.
    passes_on = inner is not None and home in ("builtins", "contextlib", "functools")
    builtin = isinstance(code, BuiltinFunctionType) and is_library(code.__module__ or "")
    return (passes_on or builtin or is_library(home)) and (inner is None or from_library(inner))


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES or module_name in _COMPRESSED_TENSORS
