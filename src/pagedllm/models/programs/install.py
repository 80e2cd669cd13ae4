"""Making a shadow's layers run their programs."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from pagedllm.errors import EngineError
from pagedllm.models.layers import attention
from pagedllm.models.programs.calls import follow
from pagedllm.models.programs.events import Ref, thaw
from pagedllm.models.programs.runs import LayerRun
from pagedllm.models.programs.tape import tensors_in
from pagedllm.models.watching.user_code import forward_slot
from pagedllm_kernels import Kernels
from pagedllm_kernels.program import Attend, Decoder


def install(shadow: nn.Module, run: LayerRun, kernels: Kernels, invariant: bool) -> None:
    *others, last = layers = [shadow.get_submodule(name) for name in run.names]
    unfused = [_own_forward(layer) for layer in layers]
    attentions = sum(isinstance(step, Attend) for step in run.program.steps)
    decoder = kernels.Decoder(run.program, invariant)
    vars(last)[forward_slot(last)] = functools.partial(_run, run, decoder, attentions, unfused)
    for layer, own, (path, _), result in zip(others, unfused, run.handed_on, run.results, strict=False):
        vars(layer)[forward_slot(layer)] = functools.partial(_wait, own, path, result)


def _own_forward(layer: nn.Module) -> Callable[..., Any]:
    """Of a copy, since a cycle would keep the weights alive after the model is deleted."""
    forward: Callable[..., Any] = getattr(copy.copy(layer), forward_slot(layer))
    return forward


def _wait(own: Callable[..., Any], path: Sequence[Any], result: Any, *arguments: Any, **named: Any) -> Any:
    """The last layer of a run does the work, since only then are all the inputs known. Until then, one stands in."""
    if not (step := attention.current_step()).fuses:
        return own(*arguments, **named)
    step.waiting.append(given := (arguments, named))
    hidden = follow(given, path)
    return hidden if type(result) is Ref else thaw(result, lambda _: hidden)


def _run(
    run: LayerRun, decoder: Decoder, attentions: int, unfused: list[Callable[..., Any]], *arguments: Any, **named: Any
) -> Any:
    if not (step := attention.current_step()).fuses:
        return unfused[-1](*arguments, **named)
    calls, step.waiting = [*step.waiting, (arguments, named)], []
    handed = zip(run.handed_on, calls, calls[1:], strict=False)
    if len(calls) != len(unfused) or any(follow(a, gave) is not follow(b, took) for (gave, took), a, b in handed):
        raise EngineError("The model did something between its layers that it had not done when it was traced.")
    inputs = [rows.flatten(follow(calls[place], path)) for place, path, rows in run.inputs]
    if not decoder.pays(inputs[0]):
        return _run_own_code(run, unfused, calls)
    outputs = decoder.run(inputs, step.context(attentions, inputs[0].device))
    pairs = zip(run.outputs.items(), outputs, strict=True)
    return thaw(run.results[-1], {ref: rows.restore(step.cleared(output)) for (ref, rows), output in pairs}.get)


def _run_own_code(run: LayerRun, unfused: list[Callable[..., Any]], calls: list[Any]) -> Any:
    result = unfused[0](*calls[0][0], **calls[0][1])
    for forward, (arguments, named), (_, path) in zip(unfused[1:], calls[1:], run.handed_on, strict=True):
        arguments, named = _with((arguments, named), path, tensors_in(result)[0])
        result = forward(*arguments, **named)
    return result


def _with(item: Any, path: Sequence[Any], new: Any) -> Any:
    """A copy of `item` that has `new` at the end of `path`."""
    if not path:
        return new
    changed = dict(item) if isinstance(item, dict) else list(item)
    changed[path[0]] = _with(item[path[0]], path[1:], new)
    return type(item)(changed)
