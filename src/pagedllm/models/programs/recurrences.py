"""Tracing through a recurrent mixer, where it leaves its state to functions that the kernels have too.

The mixer is traced as if each token were a request that decodes. The kernels then take a request's tokens in turn.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from pagedllm.models.layers.mixers import Mixer, by_place, cache_of
from pagedllm.models.programs.tape import ESCAPE, Tape
from pagedllm.models.shadow import contents
from pagedllm.models.watching.user_code import forward_slot


def install(shadow: nn.Module, mixers: Sequence[Mixer], tape: Tape) -> None:
    stand_ins = {name: functools.partial(function, tape) for name, function in _STAND_INS.items()}
    for mixer in mixers:
        module = shadow.get_submodule(mixer.name)
        forward = getattr(copy.copy(module), slot := forward_slot(module))
        # Only transformers' own functions are known to mean what their names say.
        if isinstance(forward, MethodType) and type(module).__module__.startswith("transformers.models."):
            file = vars(sys.modules[type(module).__module__])
            forward = MethodType(_with_names(forward.__func__, file, stand_ins), forward.__self__)
        vars(module)[slot] = functools.partial(_mix, tape, mixer, forward)


def _mix(tape: Tape, mixer: Mixer, forward: Any, *arguments: Any, **named: Any) -> Any:
    given, first = by_place(arguments, named), 0 if arguments else "hidden_states"
    given[first] = given[first].transpose(0, 1).contiguous()
    with tape.paused():
        states = [spec.zeros(len(given[first])) for spec in mixer.states]
    tape.add_states({(mixer.name, number): state for number, state in enumerate(states)})
    given[mixer.place] = cache = cache_of(mixer, states)
    vars(cache)["increase_count"] = lambda *_, **__: None  # one count for all requests means nothing
    output = forward(*map(given.get, range(len(arguments))), **{k: x for k, x in given.items() if type(k) is str})
    for spec, state in zip(mixer.states, states, strict=True):
        if getattr(cache.layers[spec.layer], spec.kind)[spec.number] is not state:
            tape.note(ESCAPE, ("a new state",), {}, None)
    parts = output if isinstance(output, tuple) else (output,)
    joined = tuple(None if part is None else part.flatten(0, 1)[None] for part in parts)
    return joined if isinstance(output, tuple) else joined[0]


def _convolve(
    tape: Tape, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    with tape.paused():
        result = torch.zeros_like(x)
    tape.note("convolve", (x, state, weight, bias), {}, result)
    activated: Tensor = result if activation is None else ACT2FN[activation](result)
    return activated


def _delta_rule(
    tape: Tape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Each is `[tokens, 1, heads, ...]`."""
    with tape.paused():
        result = torch.zeros_like(value, dtype=query.dtype, memory_format=torch.contiguous_format)
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query * key.shape[3] ** -0.5, key))
    tape.note("delta_rule", (query, key, value, g.float().exp(), beta, initial_state), {}, result)
    return result, initial_state


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_update": _convolve,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
}


def _with_names(function: Any, file: dict[str, Any], stand_ins: dict[str, Any]) -> Any:
    """A copy of `function` that finds `stand_ins` in its `file`, as do the file's functions that it calls.

    Patching the file itself would reach other threads.
    """
    names = dict(file)

    def copied(item: Any, path: frozenset[int] = frozenset()) -> Any:
        if isinstance(item, nn.Module):  # a function, wrapped so that a hub's kernel can take its place
            held = map(contents, getattr(type(item).forward, "__closure__", None) or ())
            item = next((each for each in held if getattr(each, "__globals__", None) is file), item)
        if not isinstance(item, FunctionType) or id(item) in path or not (item.__closure__ or item.__globals__ is file):
            return item
        cells = tuple(CellType(copied(contents(cell), path | {id(item)})) for cell in item.__closure__ or ())
        space = names if item.__globals__ is file else item.__globals__
        twin = FunctionType(item.__code__, space, item.__name__, item.__defaults__, cells)
        twin.__kwdefaults__ = item.__kwdefaults__
        return twin

    names.update({name: stand_ins.get(name) or copied(item) for name, item in file.items()})
    return copied(function)
