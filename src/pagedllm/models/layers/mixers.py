"""Recurrent and convolutional layers, which keep a state for each request and no pages.

A *mixer* is a module that writes such a state to transformers' cache. In a step, the user's own mixer runs once for
each run of requests with equally many tokens, on a cache that holds just their states.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from pagedllm.models.layers import attention, rope
from pagedllm.models.private_names import CACHE_ARGUMENT
from pagedllm.models.shadow import make_shadow


class StateSpec(NamedTuple):
    layer: int
    kind: str  # the attribute of the cache's layer that holds it
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def zeros(self, slots: int) -> Tensor:
        return torch.zeros(slots, *self.shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Mixer:
    name: str
    states: list[StateSpec]
    place: int | str  # of the cache among its arguments
    cache: Any = field(repr=False)  # one that has been written to, as a pattern


def discover(model: Any) -> list[Mixer]:
    """Watch stock run two tokens, and see which modules write states."""
    shadow, cache = make_shadow(model), DynamicCache(config=model.config.get_text_config(decoder=True))
    rope.detach(shadow)
    stack: list[tuple[str, int | str | None]] = []
    writers: dict[tuple[str, int | str], set[tuple[int, str, int]]] = {}

    def enter(name: str, _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = by_place(arguments, named)
        stack.append((name, next((key for key in given if given[key] is cache), None)))

    def leave(*_: Any) -> None:
        stack.pop()

    def note(kind: str, update: Any, states: Any, layer_idx: int, state_idx: int = 0, **more: Any) -> Any:
        name, place = stack[-1]
        if place is not None:
            writers.setdefault((name, place), set()).add((layer_idx, kind, state_idx))
        return update(states, layer_idx, state_idx, **more)

    for name, module in shadow.named_modules():
        module.register_forward_pre_hook(functools.partial(enter, name), with_kwargs=True)
        module.register_forward_hook(leave)
    watched = {"update_conv_state": "conv_states", "update_recurrent_state": "recurrent_states"}
    for method, kind in watched.items():
        vars(cache)[method] = functools.partial(note, kind, getattr(cache, method))
    shadow(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=True, **{CACHE_ARGUMENT: cache})
    for method in watched:
        del vars(cache)[method]

    def spec(layer: int, kind: str, number: int) -> StateSpec:
        state = getattr(cache.layers[layer], kind)[number]
        return StateSpec(layer, kind, number, tuple(state.shape[1:]), state.dtype, state.device)

    mixers = []
    for name, place in writers:
        if not any(name.startswith(f"{outer}.") for outer, _ in writers):
            inner = [states for (other, _), states in writers.items() if f"{other}.".startswith(f"{name}.")]
            mixers.append(Mixer(name, [spec(*state) for state in sorted(set().union(*inner))], place, cache))
    for state in (state for mixer in mixers for state in mixer.states):
        getattr(cache.layers[state.layer], state.kind)[state.number] = None
    return mixers


def install(shadow: nn.Module, mixers: Sequence[Mixer]) -> None:
    for mixer in mixers:
        module = shadow.get_submodule(mixer.name)
        # Of a copy, since a cycle would keep the weights alive after the model is deleted.
        vars(module)["forward"] = functools.partial(_mix, mixer, copy.copy(module).forward)


def _mix(mixer: Mixer, forward: Any, *arguments: Any, **named: Any) -> Any:
    step = attention.current_step()
    given = by_place(arguments, named)
    first = 0 if arguments else "hidden_states"
    hidden, (slots, batch), states = given[first][0], step.row.layouts[0], step.past.states[mixer.name]
    seats = batch.table_rows.long()
    if step.row.padded:
        seats = seats.where(slots >= 0, len(states[0]) - 1)
    sizes = [count * length for count, length in step.row.runs]
    outputs, counts = [], [count for count, _ in step.row.runs]
    adapters = [None] * len(sizes) if step.adapters is None else step.adapters.split(sizes)
    for rows, owners, numbers in zip(hidden.split(sizes), seats.split(counts), adapters, strict=True):
        step.adapters = numbers
        owners = owners.to(states[0].device)
        given[first] = rows.unflatten(0, (len(owners), -1))
        given[mixer.place] = cache = cache_of(mixer, [state.index_select(0, owners) for state in states])
        output = forward(*map(given.get, range(len(arguments))), **{k: x for k, x in given.items() if type(k) is str})
        for spec, state in zip(mixer.states, states, strict=True):
            state.index_copy_(0, owners, getattr(cache.layers[spec.layer], spec.kind)[spec.number])
        outputs.append(output if isinstance(output, tuple) else (output,))
    step.adapters = step.row.adapters
    joined = tuple(
        None if parts[0] is None else step.cleared(torch.cat([part.flatten(0, 1) for part in parts]))[None]
        for parts in zip(*outputs, strict=True)
    )
    return joined if isinstance(output, tuple) else joined[0]


def by_place(arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[Any, Any]:
    return {**dict(enumerate(arguments)), **named}


def cache_of(mixer: Mixer, states: list[Tensor]) -> Any:
    cache = copy.copy(mixer.cache)
    cache.layers = list(cache.layers)
    for index in {spec.layer for spec in mixer.states}:
        cache.layers[index] = layer = copy.copy(cache.layers[index])
        layer.conv_states, layer.recurrent_states = dict(layer.conv_states), dict(layer.recurrent_states)
    for spec, state in zip(mixer.states, states, strict=True):
        getattr(cache.layers[spec.layer], spec.kind)[spec.number] = state
    return cache
