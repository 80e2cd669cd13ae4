"""Finding all the code in a model that its libraries did not put there."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from pagedllm.models.watching import patches
from pagedllm.models.watching.user_code import from_library, hooks, is_library, users_calls

_FUNCTIONS = (FunctionType, MethodType, functools.partial)
_FORWARDS = ("forward", "_old_forward", "_original_forward")  # accelerate keeps what it wraps under the last two


@dataclass
class Survey:
    """Each list names its finds, for an error message."""

    # Hooks and patched forwards are written for stock's batches and steps, and often go by their shape.
    hooks: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # of the user's own modules
    functions: list[str] = field(default_factory=list)  # that have been patched
    attributes: list[str] = field(default_factory=list)  # the user's functions that a module holds
    lost: list[str] = field(default_factory=list)  # patched functions whose place the kernels take
    remote: bool = False  # the checkpoint has brought code

    @property
    def has_user_code(self) -> bool:
        """Such code may have state that nobody can watch."""
        return bool(self.hooks or self.classes or self.functions or self.attributes)


def survey(model: Any) -> Survey:
    modules = _for_text(model)
    found = Survey()
    found.functions, found.lost = patches.patched(model, modules.values())
    for name, module in modules.items():
        kind, name = type(module), name or "the model itself"
        for hook in (*hooks(module).values(), *_placements(vars(module).get("_hf_hook"))):
            if _is_users(hook, module):
                found.hooks.append(f"a hook on {name}")
        calls = users_calls(kind)
        patched = [call for call in calls if is_library(_owner(kind, call).__module__)]
        if any(_is_users(vars(module)[slot], module) for slot in _FORWARDS if slot in vars(module)):
            patched.append("forward")
        if patched:
            found.hooks.append(f"a patched {patched[0]} on {name}")
        # The model's own class and attributes often differ only in how they generate or save.
        elif calls or (module is not model and not is_library(kind.__module__)):
            found.classes.append(kind.__name__)
        found.attributes += [f"{name}.{key}" for key in users_attributes(module) if module is not model]
        found.remote |= is_remote(module)
    return found


def users_attributes(module: nn.Module) -> list[str]:
    """The names of those that are functions of the user's."""
    given = vars(module).items()
    return [key for key, value in given if _is_code(value) and not key.endswith("forward") and not from_library(value)]


def is_remote(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers_modules.")


def _owner(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if name in vars(base))


def _is_code(value: Any) -> bool:
    """A function, or an object that stands in for one. Python's own built-ins have no state."""
    is_object = callable(value) and not isinstance(value, type) and type(value).__module__ != "builtins"
    return is_object or isinstance(value, _FUNCTIONS)


def _for_text(model: Any) -> dict[str, nn.Module]:
    """All modules but the towers for images and sound, which never run on the engine."""
    decoder = model.get_decoder()
    inner = set(decoder.modules())
    towers = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and module not in inner and decoder not in module.modules()
        if module.config is not getattr(decoder, "config", module.config)
    )
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(towers)}


def _placements(hook: Any) -> Iterator[Any]:
    """accelerate's hook, and those that it runs in turn."""
    if hook is not None:
        yield hook
        for inner in getattr(hook, "hooks", ()):
            yield from _placements(inner)


def _is_users(code: Any, module: nn.Module, depth: int = 8) -> bool:
    """A library's wrapper may hold the user's function, in its closure or among its arguments."""
    if getattr(code, "__func__", code) is type(module).forward or not depth:
        return False
    if not from_library(code):
        return True
    held = [getattr(code, "__wrapped__", None)]
    if isinstance(code, functools.partial):
        held += [code.func, *code.args, *code.keywords.values()]
    for cell in getattr(code, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that was never assigned
            held.append(cell.cell_contents)
    inner = (part for part in held if isinstance(part, _FUNCTIONS) or _is_wrapper(part))
    return any(_is_users(part, module, depth - 1) for part in inner)


def _is_wrapper(value: Any) -> bool:
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
