"""Writing down what layers do to tensors, as torch's dispatcher sees it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pagedllm.models.programs.events import Event, Form, Group, Ref, Slot, Span, Trace
from pagedllm.models.watching.user_code import is_library
from pagedllm_kernels.program import StateName

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
# These take a tensor's numbers to where the dispatcher cannot follow.
_ESCAPES = {"tolist", "numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__", "__set__"}
_MOST_LITERALS = 64
ESCAPE, LITERAL = "escape", "literal"


@dataclass(eq=False)
class Visit:
    """One call of a layer."""

    name: str
    device: torch.device
    forms: list[Form] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # one for each form
    parts: list[Any] = field(default_factory=list)
    trace: Trace | None = None
    attentions: list[int] = field(default_factory=list)  # the places of its calls among all
    # Who took what it returned, and who took what it had put aside. `None` is the model's code between the layers.
    takers: set["Visit | None"] = field(default_factory=set)
    borrowers: set["Visit | None"] = field(default_factory=set)
    undisturbed: bool = True  # nothing was written in place, or attended to, since the visit before
    remembers: bool = False
    refs: dict[int, Ref] = field(default_factory=dict)

    def slot(self, part: Any) -> Slot:
        self.parts.append(part)
        return Slot(len(self.parts) - 1)


class Tape:
    """Its modes belong to the thread that records."""

    def __init__(self, weights: set[int], tokens: int, dtype: torch.dtype) -> None:
        """`weights` has the ids of the tensors that modules hold."""
        self.visits: list[Visit] = []
        self._states: dict[int, tuple[StateName, Tensor]] = {}  # by the tensor's id
        self._weights, self._tokens, self._dtype = weights, tokens, dtype
        self._visit: Visit | None = None
        self._events: list[Event | Span] = []
        self._makers: dict[int, tuple[Visit, bool]] = {}  # of each tensor, and whether it was returned
        self._paused = self._disturbed = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Escapes(self), _Ops(self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._paused = before

    def finish(self) -> list[Visit]:
        """Stand-ins in cycles may outlive the trace, so the tape lets go of the weights."""
        visits, self.visits, self._visit = self.visits, [], None
        self._makers.clear()
        return visits

    def add_states(self, states: Mapping[StateName, Tensor]) -> None:
        self._states |= {id(state): (name, state) for name, state in states.items()}

    def layer(
        self, name: str, state: dict[str, Any], forward: Callable[..., Any], /, *arguments: Any, **named: Any
    ) -> Any:
        if self._visit is not None:
            return self.module(name, state, forward, *arguments, **named)
        with self.paused():
            given = tensors_in((arguments, named))
            visit = self._visit = Visit(name, given[0].device if given else torch.device("meta"))
            visit.undisturbed, self._disturbed = not self._disturbed, False
            for tensor in given:
                self._ref(tensor, "input")
        result = self.module(name, state, forward, *arguments, **named)
        call, self._visit = self._events.pop(), None
        assert isinstance(call, Span)
        visit.trace = Trace(call, tuple(visit.forms), self._tokens, self._dtype, visit.remembers)
        self._makers |= {id(tensor): (visit, True) for tensor in tensors_in(result) if id(tensor) in visit.refs}
        self.visits.append(visit)
        return result

    def module(
        self, name: str, state: dict[str, Any], forward: Callable[..., Any], /, *arguments: Any, **named: Any
    ) -> Any:
        """A call of a module, whose attributes are `state`."""
        if self._visit is None or self._paused:
            return forward(*arguments, **named)
        outer, self._events = self._events, []
        with self.paused():
            frozen = self._freeze(arguments), self._freeze(named)
            given = [tensor for tensor in tensors_in((arguments, named)) if not tensor.is_inference()]
            versions = [tensor._version for tensor in given]
        before = state.copy()
        result = forward(*arguments, **named)
        with self.paused():
            changed = (value for key, value in state.items() if value is not before.get(key))
            self._visit.remembers |= not all(isinstance(value, Tensor) for value in changed)
            kept = versions == [tensor._version for tensor in given]
            views = any(share_memory(new, old) for new in tensors_in(result) for old in given)
            within = name.removeprefix(self._visit.name).lstrip(".")
            outer.append(Span(within, *frozen, self._freeze(result), tuple(self._events), kept and not views))
        self._events = outer
        return result

    def note(self, function: Any, arguments: Any, named: Mapping[str, Any], result: Any) -> None:
        """Add an event. Tensors in its `result` that are new count as made by it."""
        if self._paused:
            return
        with self.paused():
            if self._visit is None:
                self.mention(arguments, named)
                self._disturbed |= _writes(function)
                return
            frozen = self._freeze(tuple(arguments)), self._freeze(named)
            self._events.append(Event(function, *frozen, self._freeze(result, "made")))

    def attends(self, number: int) -> None:
        if self._visit is None:
            self._disturbed = True
        else:
            self._visit.attentions.append(number)

    def mention(self, *items: Any) -> None:
        """The model's own code needs these tensors here."""
        for tensor in tensors_in(items):
            maker, returned = self._makers.get(id(tensor), (None, False))
            if maker is not None and maker is not self._visit:
                (maker.takers if returned else maker.borrowers).add(self._visit)

    def _freeze(self, item: Any, origin: str = "foreign") -> Any:
        if isinstance(item, _CONSTANTS):
            return item
        if isinstance(item, Tensor):
            return self._ref(item, origin)
        if type(item) in (tuple, list, dict, torch.Size) or type(item).__module__ == "torch.return_types":
            pairs = item.items() if type(item) is dict else enumerate(item)
            kind = type(item) if type(item) in (list, dict) else tuple
            return Group(kind, tuple((key, self._freeze(inner, origin)) for key, inner in pairs))
        assert self._visit is not None
        return self._visit.slot(item)

    def _ref(self, tensor: Tensor, origin: str) -> Ref:
        visit = self._visit
        assert visit is not None
        if (known := visit.refs.get(id(tensor))) is not None:
            return known
        slot = None
        if id(tensor) in self._states:
            origin, slot = "state", visit.slot(self._states[id(tensor)][0])
        elif id(tensor) in self._weights:
            origin, slot = "weight", visit.slot(tensor)
        elif origin == "made":
            self._makers[id(tensor)] = visit, False
        else:
            self.mention(tensor)
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        strides = tensor.stride() if plain else ()
        visit.forms.append(
            Form(tuple(tensor.shape), strides, tensor.dtype, origin, slot, plain and tensor.device == visit.device)
        )
        visit.tensors.append(tensor)  # held, so that no other comes to have its id
        visit.refs[id(tensor)] = ref = Ref(len(visit.forms) - 1)
        return ref


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    inner = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else ()
    return [tensor for each in inner for tensor in tensors_in(each)]


def share_memory(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def _writes(function: Any) -> bool:
    return not isinstance(function, str) and function._schema.is_mutable


@functools.cache
def _is_composite(function: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return function.namespace == "aten" and bool(function.has_kernel_for_dispatch_key(key))


class _Ops(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler for this, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd takes these apart, but never sees tensors that were made in inference mode.
        if _is_composite(func) and not types:
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default and result.numel() <= _MOST_LITERALS:
            with self._tape.paused():
                numbers = result.flatten().tolist()
            self._tape.note(LITERAL, numbers, {}, result)
        else:
            self._tape.note(func, args, kwargs, result)
        return result


class _Escapes(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # A compiled extension's work does not pass through the dispatcher either.
        if name in _ESCAPES or not is_library(getattr(func, "__module__", None) or "torch"):
            self._tape.note(ESCAPE, (name, args), {}, None)
        return func(*args, **(kwargs or {}))
