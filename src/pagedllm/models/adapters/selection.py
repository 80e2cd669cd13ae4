"""Which of PEFT's adapters are active. PEFT keeps that in each layer, and switches the layers one by one."""

import sys
import time
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from pagedllm.models.readers.common import is_class

# The id of each of the user's layers that applies an adapter, with their names in order.
Selection = frozenset[tuple[int, tuple[str, ...]]]
BASE: Selection = frozenset()
ATTRIBUTES = frozenset({"_active_adapter", "_disable_adapters"})

_SWITCH_SECONDS = 1.0  # the longest that another thread's switch is waited for


class Active(NamedTuple):
    """All that `set_adapter` and `disable_adapter` decide."""

    selection: Selection = BASE
    others: tuple[str, ...] = ()  # the settings of PEFT's other modules


def is_layer(module: Any) -> bool:
    """Whether it is LoRA around a linear, and not merged."""
    names = "Linear", "Linear4bit", "Linear8bitLt", "TorchaoLoraLinear"
    return is_class(module, "peft.tuners.lora", *names) and not module.merged_adapters


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules`, but not into LoRA's layers, which hold most of a model's modules."""
    yield name, module
    for key, child in () if is_layer(module) else list(module._modules.items()):
        if child is not None:
            yield from walk(child, f"{name}.{key}" if name else key)


def layers_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in walk(model) if is_layer(module)}


def active(attributes: Mapping[str, Any], name: str | None = None) -> tuple[str, ...]:
    """The adapters that a layer with these attributes applies; or would, to a row with that `name`."""
    names = () if attributes["_disable_adapters"] else _wanted(attributes) if name is None else (name,)
    return tuple(name for name in names if name in attributes["_modules"]["lora_A"])


def of(layers: Mapping[str, Any], name: str | None = None) -> Selection:
    return frozenset((id(layer), names) for layer in layers.values() if (names := active(vars(layer), name)))


def settled(layers: Mapping[str, Any], known: Container[Selection] = ()) -> Selection:
    """Not one from the middle of a switch. Layers that go on disagreeing have been set by hand."""
    deadline = time.monotonic() + _SWITCH_SECONDS
    while (found := of(layers)) not in known and time.monotonic() < deadline:
        settings = {(layer._disable_adapters, _wanted(vars(layer))) for layer in layers.values()}
        if len(settings) <= 1 and of(layers) == found:
            break
        time.sleep(0.002)
    return found


def now(model: nn.Module, known: Container[Selection] | None = None) -> Active:
    """With `known`, the selection is `settled`."""
    if "peft" not in sys.modules:
        return Active()
    switched = {name: module for name, module in walk(model) if "_active_adapter" in vars(module)}
    layers = {name: module for name, module in switched.items() if is_layer(module)}
    others = (vars(module) for name, module in switched.items() if name not in layers)
    return Active(
        of(layers) if known is None else settled(layers, known),
        tuple(repr((each["_active_adapter"], each.get("_disable_adapters"))) for each in others),
    )


def pin(shadow: nn.Module, names: Mapping[str, tuple[str, ...]]) -> None:
    """Make PEFT's own code apply just these, which are by the layer's name."""
    for name, layer in layers_of(shadow).items():
        vars(layer).update(_active_adapter=list(names.get(name, ())), _disable_adapters=False)


def _wanted(attributes: Mapping[str, Any]) -> tuple[str, ...]:
    names = attributes["_active_adapter"]
    return (names,) if isinstance(names, str) else tuple(names)
