"""Which layers become programs, and which of those follow each other so closely that they can be one."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from pagedllm.models.adapters.own_code import Adapted
from pagedllm.models.layers import positions
from pagedllm.models.programs.calls import Callee, Rows
from pagedllm.models.programs.events import Ref, Slot, Trace, leaves, refs_in
from pagedllm.models.programs.lanes import MIXES, UntraceableError
from pagedllm.models.programs.lowering import Lowered, lower
from pagedllm.models.programs.schedule import needed, schedule
from pagedllm.models.programs.tape import Visit
from pagedllm.models.programs.tracing import is_layer
from pagedllm.models.watching.survey import is_remote, users_attributes
from pagedllm.models.watching.user_code import forward_slot, hooks, is_library, is_plain_or_placed
from pagedllm_kernels.program import Call, Pick, Program, RowOp, Value, reads

Path = tuple[Any, ...]  # the keys that lead from a call's arguments, by place and by name, to a tensor


class Unit(NamedTuple):
    """A layer, or a module around them, that can be fused."""

    visit: Visit
    trace: Trace
    lowered: Lowered

    @property
    def paths(self) -> dict[Ref, Path]:
        call = self.trace.call
        found = leaves(call.arguments, (0,)) + leaves(call.named, (1,))
        return {ref: path for path, ref in reversed(found) if isinstance(ref, Ref)}


@dataclass(frozen=True)
class LayerRun:
    names: list[str]
    program: Program
    inputs: list[tuple[int, Path, Rows]]  # each with the number of the layer that is given it
    handed_on: list[tuple[Path, Path]]  # where each layer but the last, and the one after it, take the hidden states
    results: list[Any]  # what each layer returns, with a `Ref` for each tensor
    outputs: dict[Ref, Rows]


@dataclass
class Plan:
    chains: list[list[Unit]] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)  # why, by the layer's name
    around: list[str] = field(default_factory=list)  # the other modules that ran, and stay as they are
    mixing: list[str] = field(default_factory=list)  # the layers whose result, for one token, was seen to use another
    own_attentions: list[int] = field(default_factory=list)


def plan(shadow: nn.Module, visits: Sequence[Visit], attentions: int) -> Plan:
    """`shadow` is as the traced one was before. The model makes so many calls of attention."""
    lowered: dict[Trace, Lowered | UntraceableError] = {}
    units: dict[Visit, Unit] = {}
    reasons: dict[str, str] = {}
    firsts: dict[str, Visit] = {}
    for visit in visits:
        trace = visit.trace
        assert trace is not None
        if trace not in lowered:
            lowered[trace] = _lowered(trace)
        if isinstance(found := lowered[trace], UntraceableError):
            reasons[visit.name] = str(found)
        elif reason := _objection(shadow, visit, firsts.setdefault(visit.name, visit), found):
            reasons[visit.name] = reason
        else:
            units[visit] = Unit(visit, trace, found)
    for visit in reversed(visits):
        if any(other is None or other.name in reasons for other in visit.borrowers):
            reasons.setdefault(visit.name, "it puts a tensor aside for code that is not fused")

    made = Plan(unfused={name: why for name, why in reasons.items() if is_layer(shadow, name)})
    made.around = [name for name in reasons if name not in made.unfused]
    made.mixing = [visit.name for visit in visits if visit.trace is not None and _mixes(lowered[visit.trace])]
    fused = {number for visit in visits if visit.name not in reasons for number in visit.attentions}
    made.own_attentions = sorted(set(range(attentions)) - fused)
    calls, before = Counter(visit.name for visit in visits), None
    for visit in visits:
        unit = None if visit.name in reasons or firsts[visit.name] is not visit else units[visit]
        once = calls[visit.name] == 1
        if unit is not None and once and before is not None and _hands_on(before, unit):
            made.chains[-1].append(unit)
        elif unit is not None:
            made.chains.append([unit])
        before = unit if once else None
    return made


def _lowered(trace: Trace) -> Lowered | UntraceableError:
    try:
        found = lower(trace)
    except UntraceableError as error:
        return error.copy()
    steps = needed(found.steps, [value for value, _ in found.outputs.values()])
    read = {value for step in steps for value in reads(step)}
    inputs = {ref: given for ref, given in found.inputs.items() if given[0] in read}
    return Lowered(inputs, steps, found.outputs) if inputs else UntraceableError("it computes nothing from its input")


def _mixes(lowered: Lowered | UntraceableError) -> bool:
    if isinstance(lowered, UntraceableError):
        return str(lowered) == MIXES
    return any(isinstance(step, Call) and step.name.endswith(MIXES) for step in lowered.steps)


def _objection(shadow: nn.Module, visit: Visit, first: Visit, lowered: Lowered) -> str:
    # A trace holds for one path through the code. Other code than a library's may choose its path by anything, such as
    # a flag or the number of tokens, and may do more than compute.
    for name, inner in shadow.get_submodule(visit.name).named_modules():
        if not _is_librarys(inner):
            return f"{name or 'it'} has a hook, remote code or code of your own"
    names = visit.name.split(".")
    caller = ".".join(names[: -2 if names[-1].isdigit() else -1])
    if not _is_librarys(shadow.get_submodule(caller)):
        return f"{caller or 'the model'}, which calls it, has a hook, remote code or code of your own"
    if not is_layer(shadow, visit.name) and not all(isinstance(step, RowOp) for step in lowered.steps):
        return "it is no norm"
    if visit.trace != first.trace or any(a is not b for a, b in zip(visit.parts, first.parts, strict=True)):
        return "it is called several times, in different ways"
    return ""


def _is_librarys(module: nn.Module) -> bool:
    given = vars(module).get("forward")
    ours = isinstance(given, functools.partial) and given.func.__module__ == positions.__name__ and not hooks(module)
    ours |= isinstance(adapted := vars(module).get(forward_slot(module)), Adapted) and adapted.plain
    foreign = is_remote(module) or users_attributes(module) or not is_library(type(module).__module__)
    return not foreign and (ours or is_plain_or_placed(module))


def _hands_on(first: Unit, second: Unit) -> bool:
    """Whether the first's result goes to the second alone, so that its own input can stand in for it until then."""
    results, given = refs_in(first.trace.call.result), next(iter(first.lowered.inputs))
    if len(results) != 1 or first.visit.takers != {second.visit} or not second.visit.undisturbed:
        return False
    before, after = first.trace.forms[given.number], first.trace.forms[results[0].number]
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        return False
    taken = second.visit.refs.get(id(first.visit.tensors[results[0].number]))
    return taken in second.lowered.inputs


def bind(shadow: nn.Module, chain: Sequence[Unit]) -> LayerRun:
    """One program for the chain, with the weights and modules of `shadow`."""
    numbers = itertools.count()
    known: dict[int, Value] = {}  # by the id of the tensor that the trace saw
    items: list[Any] = []
    inputs: dict[Value, tuple[int, Path, Rows]] = {}
    for place, unit in enumerate(chain):
        binder, paths = _Binder(shadow.get_submodule(unit.visit.name), unit.visit.parts, numbers), unit.paths
        for ref, (value, rows) in unit.lowered.inputs.items():
            if (key := id(unit.visit.tensors[ref.number])) not in known:
                known[key] = binder.bound(value)
                inputs[known[key]] = place, paths[ref], rows
            binder.values[value] = known[key]
        items += map(binder.bound, unit.lowered.steps)
        outputs = {ref: binder.bound(value) for ref, (value, _) in unit.lowered.outputs.items()}
        known |= {id(unit.visit.tensors[ref.number]): value for ref, value in outputs.items()}
    return LayerRun(
        [unit.visit.name for unit in chain],
        schedule(items, list(inputs), list(outputs.values())),
        list(inputs.values()),
        [_handed_on(first, second) for first, second in itertools.pairwise(chain)],
        [unit.trace.call.result for unit in chain],
        {ref: rows for ref, (_, rows) in chain[-1].lowered.outputs.items()},
    )


def _handed_on(first: Unit, second: Unit) -> tuple[Path, Path]:
    (result,) = first.lowered.outputs
    taken = second.visit.refs[id(first.visit.tensors[result.number])]
    return first.paths[next(iter(first.lowered.inputs))], second.paths[taken]


class _Binder:
    """Gives a kind's steps one layer's weights, and values that no other layer has."""

    def __init__(self, layer: nn.Module, parts: Sequence[Any], numbers: "itertools.count[int]") -> None:
        self._layer, self._parts, self._numbers = layer, parts, numbers
        self.values: dict[Value, Value] = {}

    def bound(self, item: Any) -> Any:
        kind = type(item)
        if kind is Value:
            if item not in self.values:
                self.values[item] = Value(next(self._numbers), item.width, item.dtype)
            return self.values[item]
        if kind is Slot:
            return self._parts[item.number]
        if kind is Callee:
            return item.bound(self._layer, self._parts)
        if kind is Pick:
            return Pick(self.bound(item.out), self.bound(item.sources), item.runs)
        if isinstance(item, tuple):
            inner = map(self.bound, item)
            return tuple(inner) if kind is tuple else kind(*inner)
        return item
