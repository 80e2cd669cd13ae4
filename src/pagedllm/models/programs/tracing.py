"""Running a shadow once under a tape. Linears, experts, attention and recurrent rules are noted, and not computed."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.adapters.own_code import Adapted
from pagedllm.models.layers import attention, experts, linears
from pagedllm.models.layers.attention import Past
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.programs import recurrences
from pagedllm.models.programs.tape import ESCAPE, Tape, Visit, tensors_in
from pagedllm.models.trials.probe import elsewhere, row_of_decodes
from pagedllm.models.watching.user_code import forward_slot
from pagedllm_kernels import Experts, Linear

# Any finite number does, since a trace that looks at values is not used.
_FILLER = 0.5
_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)


def trace(paged: PagedModel) -> list[Visit]:
    """The calls of layers and of the modules around them, in order. It uses up the shadow, which must be a new one."""
    shadow, tokens = paged.shadow, _token_count(paged)
    held = (tensors_in(vars(module)) for module in shadow.modules())
    tape = Tape({id(tensor) for tensors in held for tensor in tensors}, tokens, paged.layers[0].dtype)
    kernels: Any = SimpleNamespace(
        linear=functools.partial(_linear, tape), expert_linear=functools.partial(_expert_linear, tape)
    )
    experts.install(shadow, kernels)
    linears.install(shadow, kernels, False)
    recurrences.install(shadow, paged.mixers, tape)
    outermost, wrapped = set(_units(shadow)), []
    for name, module in shadow.named_modules():
        slot, note = forward_slot(module), tape.layer if name in outermost else tape.module
        if isinstance(forward := getattr(module, slot), Adapted):
            forward = functools.partial(_adapted, tape, forward)
        vars(module)[slot] = functools.partial(note, name, vars(module), forward)
        wrapped.append((module, slot))

    def run() -> None:
        row = row_of_decodes(tokens, paged.device)
        with tape.recording():
            tape.mention(paged.run(_Step(tape, row, paged.kernels, paged.layers, Past())))

    try:
        elsewhere(run, paged)
    finally:
        for module, slot in wrapped:
            del vars(module)[slot]  # each is a cycle, which would keep the weights alive
        visits = tape.finish()
    return visits


def is_layer(shadow: nn.Module, name: str) -> bool:
    """Otherwise it is one of the modules around them, such as the last norm."""
    listed = isinstance(shadow.get_submodule(name.rpartition(".")[0]), nn.ModuleList)
    return listed and next(shadow.get_submodule(name).parameters(), None) is not None


def _units(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) or not child._modules:
            yield prefix + name
        else:
            yield from _units(child, f"{prefix}{name}.")


def _token_count(paged: PagedModel) -> int:
    settings = (x for module in paged.shadow.modules() for name, x in vars(module).items() if name != "layer_idx")
    sizes = {size for tensor in paged.shadow.parameters() for size in tensor.shape}
    sizes |= {value for value in settings if type(value) is int and value > 0}
    sizes |= {size for layer in paged.layers for size in (layer.kv_heads, layer.key_dim, layer.value_dim)}
    return next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[-1])


def _linear(tape: Tape, x: Tensor, part: Linear, *_: Any) -> Tensor:
    with tape.paused():
        result = x.new_full((*x.shape[:-1], part.shape[0]), _FILLER)
    tape.note("linear", (x, part), {}, result)
    return result


def _adapted(tape: Tape, forward: Adapted, *arguments: Any, **named: Any) -> Tensor:
    """What it does depends on the step, so a program must call it."""
    tape.note(ESCAPE, ("an adapter for each row",), {}, None)
    return forward(*arguments, **named)


def _expert_linear(tape: Tape, x: Tensor, choices: Tensor, part: Experts) -> Tensor:
    with tape.paused():
        result = x.new_full((*choices.shape, part.shape[1]), _FILLER)
    tape.note("expert_linear", (x, choices, part), {}, result)
    return result


class _Step(attention.Step):
    def __init__(self, tape: Tape, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tape = tape

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        layer = self._layers[self._taken]
        self._tape.attends(self._taken)
        self._taken += 1
        with self._tape.paused():
            result = torch.full(
                (query.shape[2], query.shape[1], layer.value_dim), _FILLER, dtype=layer.dtype, device=query.device
            )
        self._tape.mention(key, value)
        settings = {"scale": layer.scale(arguments), "window": layer.window, "softcap": layer.softcap}
        extras = attention.extras(arguments)
        own = (key, value) if layer.source is None else ()
        self._tape.note("attend", (query, *own), settings | extras | {"chunked": layer.chunked}, result)
        return result
