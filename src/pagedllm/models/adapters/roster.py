"""All the adapters that one shadow holds, and the number of each choice among them. Zero is the base model."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from pagedllm.devices import is_gpu
from pagedllm.models.adapters import places, selection
from pagedllm.models.adapters.places import Place
from pagedllm.models.adapters.selection import BASE, Active, Selection
from pagedllm.models.adapters.slots import Room, Slots
from pagedllm.models.layers import linears
from pagedllm.models.readers import peft
from pagedllm.models.shadow import make_shadow
from pagedllm.models.watching.user_code import is_plain_or_placed
from pagedllm_kernels import Adapter

_MOST_ON_A_GPU = 16  # each is among a launch's arguments, which have 4 KB


class Entry(NamedTuple):
    """A choice among the model's own adapters."""

    names: Mapping[str, tuple[str, ...]]  # by the layer's name
    key: bytes  # the same in any process


@dataclass(frozen=True)
class Roster:
    # Why the shadow applies whatever was active when it was made, to every row. Then it has nothing else.
    objection: str = ""
    numbers: Mapping[Selection, int] = field(default_factory=dict)
    entries: Sequence[Entry] = ()  # by number
    slots: Slots | None = None  # for the adapters that we load, whose numbers come after those
    sites: Mapping[str, tuple[Place, tuple[Adapter, ...]]] = field(default_factory=dict)
    active: Active | None = None  # with an objection, what the shadow applies

    def install(self, shadow: nn.Module) -> None:
        for name, (place, adapters) in self.sites.items():
            linears.adapt(shadow.get_submodule(name), adapters, place.in_head)

    def pin(self, stock: nn.Module, numbers: Sequence[int]) -> None:
        """Make PEFT's own code, in a shadow that has it, give these to a batch's rows.

        Where they differ, each is one adapter alone, or none.
        """
        entries = [self.entries[number].names for number in numbers]
        selection.pin(stock, entries[0])
        if len(set(numbers)) > 1:
            named = {"adapter_names": [next(iter(entry.values()), ["__base__"])[0] for entry in entries]}
            for layer in selection.layers_of(stock).values():
                layer.register_forward_pre_hook(lambda _, given, more: (given, more | named), with_kwargs=True)


FIXED, SPLIT = Roster("it was attached with its adapters as they were"), Roster("it is split over processes")


def make(model: Any, room: Room) -> Roster:
    """With each of PEFT's adapters alone, and with those that are active now, which may be several."""
    made = _make(model, room)
    return replace(made, active=selection.now(model)) if made.objection else made


def _make(model: Any, room: Room) -> Roster:
    layers = selection.layers_of(model)
    if other := next(_others(model), None):
        return Roster(other)
    found = places.find(model) if layers or room.is_wanted else {}
    alone = dict.fromkeys(name for layer in layers.values() for name in layer.lora_A)
    if is_gpu(model.device) and len(alone) > _MOST_ON_A_GPU:
        return Roster(f"it has {len(alone)} of PEFT's adapters, and a GPU's kernels take {_MOST_ON_A_GPU}")
    # The active one comes first, since a GPU's kernels are fastest on a linear's first adapter.
    choices = [BASE, selection.settled(layers), *(_everywhere(layers, name) for name in alone)]
    numbers = {choice: number for number, choice in enumerate(dict.fromkeys(choices))}
    entries = [_entry(layers, dict(choice)) for choice in numbers]

    adapters: dict[str, list[Adapter]] = {}
    shadow: Any = make_shadow(model) if layers else model  # in eval mode
    for name in layers:
        if name not in found:
            return Roster(f"PEFT adapts {name}, which is not a linear of the language model with a row for each token")
        layer, (columns, depth, device, _) = shadow.get_submodule(name), found[name]
        base = linears.read(layer.base_layer)
        read = {key: peft.adapter(layer, key, (columns, depth), device, base) for key in layer.lora_A}
        if None in read.values() or not is_plain_or_placed(layer):
            return Roster(f"{name} has a hook, or a variant of LoRA that only PEFT's code can run")
        adapters[name] = [
            adapter._replace(number=number)
            for number, entry in enumerate(entries)
            for key in entry.names.get(name, ())
            if (adapter := read.get(key))
        ]
    slots = Slots(found, room, len(entries), model.dtype) if room.is_wanted else None
    for name, own in () if slots is None else slots.adapters.items():
        adapters.setdefault(name, []).extend(own)
    return Roster("", numbers, entries, slots, {name: (found[name], tuple(own)) for name, own in adapters.items()})


def _others(model: nn.Module) -> Iterator[str]:
    for name, module in selection.walk(model):
        inner = module.base_layer if selection.is_layer(module) else module
        if (home := type(inner).__module__).startswith("peft."):
            kind = home.split(".")[2] if home.startswith("peft.tuners.") else "PEFT"
            merged = getattr(inner, "merged_adapters", None)
            yield f"an adapter is merged into {name}" if merged else f"{name} is {kind}'s {type(inner).__name__}"


def _everywhere(layers: Mapping[str, Any], name: str) -> Selection:
    return frozenset((id(layer), (name,)) for layer in layers.values() if name in layer.lora_A)


def _entry(layers: Mapping[str, Any], by_id: Mapping[int, tuple[str, ...]]) -> Entry:
    names = {name: by_id[id(layer)] for name, layer in layers.items() if id(layer) in by_id}
    return Entry(names, hashlib.sha256(repr(names).encode()).digest() if names else b"")
