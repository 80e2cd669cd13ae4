"""Noticing, cheaply and on every call, that the user has changed the model. `weights.py` reads its tensors' bytes."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from pagedllm.models import private_names, quantised, shadow
from pagedllm.models.adapters import selection
from pagedllm.models.adapters.selection import Selection
from pagedllm.models.layers import rope
from pagedllm.models.watching import patches, user_code

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype})
_SKIPPED = frozenset(vars(nn.Module())) | private_names.INCIDENTAL_ATTRIBUTES | {"_compiled_call_impl"}
_SKIPPED |= {"rope_deltas"}  # Qwen's multimodal models set it in every stock call, and read it only without positions


@dataclass(frozen=True)
class State:
    modules: dict[int, list[object]]  # all that a shadow copies of each, but for the selection
    selection: Selection
    surroundings: list[object]  # autocast, the configs, and the functions that the modules call
    addresses: list[int]  # which a CUDA graph holds
    tensors: list[Tensor] = field(compare=False)

    def has_shadow_of(self, other: "State") -> bool:
        return self.modules == other.modules and self.surroundings == other.surroundings


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def inspect(model: Any) -> State:
    describer, modules = _Describer(), list(model.modules())
    described = {id(module): describer.module(module, vars(module)) for module in modules}
    functions = patches.functions_of(model, modules)
    surroundings: list[object] = [autocast_dtype(model.device), describer.configs(), functions]
    tensors = list(describer.tensors.values())
    addresses = [part.data_ptr() for part in quantised.plain_tensors(tensors)]
    return State(described, frozenset(describer.active.items()), surroundings, addresses, tensors)


@contextmanager
def comparing_shadows(state: State) -> Iterator[set[str]]:
    """Yields a set, which gains "modules" or "selection" when a shadow copies one that is not as `state` has it.

    Inspecting the model before and after would miss a change that another thread makes and undoes in between.
    """
    differing, active = set[str](), dict(state.selection)

    def compare(module: nn.Module, attributes: Mapping[str, Any]) -> None:
        if (describer := _Describer()).module(module, attributes) != state.modules.get(id(module)):
            differing.add("modules")
        if describer.active.get(id(module)) != active.get(id(module)):
            differing.add("selection")

    token = shadow.on_copy.set(compare)
    try:
        yield differing
    finally:
        shadow.on_copy.reset(token)


def settings(model: Any) -> object:
    """All but the weights. It is the same in any process for the same model, and differs for another."""
    modules = [
        (name, type(module).__name__, [_settings(vars(module)[key]) for key in sorted(vars(module).keys() - _SKIPPED)])
        for name, module in model.named_modules()
    ]
    return autocast_dtype(model.device), model.config.to_json_string(), modules


def _settings(value: Any) -> object:
    if isinstance(value, dict):
        return [(key, _settings(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    return value if isinstance(value, int | float | str | torch.dtype) else None


class _Describer:
    """Turns objects into values that can be compared later, and gathers the tensors and configs among them."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.active: dict[int, tuple[str, ...]] = {}
        self._configs: list[Any] = []

    def module(self, module: nn.Module, attributes: Mapping[str, Any]) -> list[object]:
        children, names, buffers = attributes["_modules"], attributes.keys() - _SKIPPED, attributes["_buffers"]
        found: list[object] = [type(module), type(module).forward, *children, *map(id, children.values())]
        found += ((key, _identity(hook)) for key, hook in user_code.hooks_in(attributes).items())
        if "rope_type" in names and (scratch := rope.scratch(module)):
            names, buffers = names - scratch, {name: x for name, x in buffers.items() if name not in scratch}
            found += [buffer.tolist() for buffer in buffers.values()]  # the shadow has its own copy of these
        if "lora_A" in children and selection.is_layer(module):
            names -= selection.ATTRIBUTES
            if active := selection.active(attributes):
                self.active[id(module)] = active
        for name in sorted(names):
            value = attributes[name]
            found += (name, value if type(value) in _PLAIN else self._value(value))
        found += map(self._value, (*attributes["_parameters"].values(), *buffers.values()))
        return found

    def configs(self) -> list[object]:
        # Trainers switch use_cache off and on, and the shadow never uses it. The list grows as inner ones are found.
        return [self._value({k: x for k, x in vars(config).items() if k != "use_cache"}) for config in self._configs]

    def _value(self, value: Any) -> object:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            form = value.dtype, value.device, value.shape, value.layout == torch.strided and value.stride()
            return id(value), form, *map(self._value, quantised.parts(value))
        if isinstance(value, dict):
            return [(key, self._value(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, set):
            return sorted(repr(self._value(item)) for item in value)
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, PreTrainedConfig) and not any(value is known for known in self._configs):
            self._configs.append(value)
        if isinstance(value, functools.partial):  # the shadow may have its own copy of the keywords
            return _identity(value), self._value(value.keywords)
        return _identity(value), *map(self._value, quantised.parts(value))


def _identity(value: Any) -> object:
    """Equal only for the very same object. An id alone would not do, since a freed object's is used again.

    Python gives out one weak reference for each object, so a comparison never reaches the object's own `__eq__`.
    """
    try:
        return id(value), weakref.ref(value)
    except TypeError:
        return id(value), value
