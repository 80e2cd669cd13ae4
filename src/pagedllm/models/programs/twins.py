"""What is known of each tensor of a trace: its lanes, or that it is a weight or a recurrent state."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm.models.programs import pairs
from pagedllm.models.programs.calls import Rows, Weight
from pagedllm.models.programs.events import Event, Form, Ref, Slot, Trace, refs_in, thaw
from pagedllm.models.programs.lanes import Sketch, UntraceableError
from pagedllm.models.programs.tape import share_memory
from pagedllm_kernels import DTYPES
from pagedllm_kernels.program import Load, Value

EXACT = (*DTYPES, torch.bool, torch.int32, torch.int64)  # the dtypes that a value can stand for
CASTS = ("_to_copy",)
_KEEP_A_STATE = (*CASTS, "clone", "detach", "alias")
_FOR_TWINS = {"view_as_complex": pairs.as_complex, "view_as_real": pairs.as_real}
# Each token loads such a weight, and repeats any arithmetic on it.
_MOST_LOADED = 2**16


class State(NamedTuple):
    slot: Slot


class Twins:
    def __init__(self, trace: Trace) -> None:
        self.sketch = Sketch(trace.tokens)
        self._forms, self._dtype = trace.forms, trace.dtype
        self._known: dict[Ref, Tensor | Weight | State] = {}
        self._loaded: dict[Slot, Tensor] = {}
        self._bases = {form.slot: form for form in trace.forms if form.slot is not None}
        self._given: list[Tensor] = []  # the lanes of the layer's inputs

    def form(self, ref: Ref) -> Form:
        return self._forms[ref.number]

    def base(self, weight: Weight | State) -> Form:
        return self._bases[weight.slot]

    def peek(self, ref: Ref) -> Tensor | Weight | State:
        if (found := self._known.get(ref)) is not None:
            return found
        if (slot := self.form(ref).slot) is None:
            raise UntraceableError("it uses a tensor that is neither its input nor its weight")
        return Weight(slot) if self.form(ref).origin == "weight" else State(slot)

    def lanes(self, ref: Any) -> Tensor:
        found = self.peek(ref) if isinstance(ref, Ref) else None
        if isinstance(found, Tensor):
            return found
        if not isinstance(found, Weight):
            raise UntraceableError("it has a recurrence that the kernels lack")
        return self.layout(found, self._load(found))

    def layout(self, weight: Weight, like: Tensor) -> Tensor:
        """The weight's views of `like`, without its casts."""
        return weight._replace(ops=tuple(op for op in weight.ops if _name(op[0]) not in CASTS)).of(like)

    def require_known(self, ref: Ref) -> None:
        if isinstance(found := self.peek(ref), Tensor):
            self.sketch.require_known(pairs.as_real(found) if found.is_complex() else found)

    def assign(self, ref: Ref, lanes: Tensor) -> None:
        """With the real tensor's strides, so that the same views can be taken."""
        form = self.form(ref)
        twin = torch.empty_strided(form.shape, form.strides, dtype=lanes.dtype, device="cpu")
        if 0 in form.strides:
            twin = twin.contiguous()
        self._known[ref] = twin.copy_(lanes.reshape(form.shape))

    def overwrite(self, ref: Ref, lanes: Tensor) -> None:
        self.lanes(ref).copy_(lanes.reshape(self.form(ref).shape).clone())

    def is_writable(self, ref: Ref) -> bool:
        found = self.peek(ref)
        if not isinstance(found, Tensor) or any(
            size > 1 and not step for size, step in zip(found.shape, found.stride(), strict=True)
        ):
            return False
        return not any(share_memory(found, other) for other in (*self._given, *self._loaded.values()))

    def give_up(self, ref: Ref, error: UntraceableError) -> None:
        self._known[ref] = self.sketch.filled(error, self.form(ref).shape)

    def forget(self, refs: list[Ref]) -> None:
        for ref in refs:
            self._known.pop(ref, None)

    def take_in(self, ref: Ref) -> tuple[Value, Rows] | None:
        """A new value for a tensor that torch computes. `None` if no value can stand for it."""
        form = self.form(ref)
        if form.slot is not None:
            return None
        try:
            if not form.plain or form.dtype not in (*EXACT, torch.complex64):
                raise UntraceableError(f"it takes a tensor of {form.dtype}, or of a special kind")
            rows = Rows.of(form.shape + (2,) * form.dtype.is_complex, self.sketch.tokens)
        except UntraceableError as error:
            self.give_up(ref, error)
            return None
        value = self.sketch.value(rows.width, torch.float32 if form.dtype.is_complex else form.dtype)
        lanes = rows.restore(self.sketch.lanes(value))
        self.assign(ref, pairs.as_complex(lanes.contiguous()) if form.dtype.is_complex else lanes)
        if form.origin == "input":
            self._given.append(self.lanes(ref))
        return value, rows

    def give_out(self, ref: Ref) -> tuple[Value, Rows]:
        """The value from which torch can have that tensor."""
        self.require_known(ref)
        if self.form(ref).dtype not in EXACT:
            raise UntraceableError(f"it computes in {self.form(ref).dtype}")
        rows = Rows.of(self.form(ref).shape, self.sketch.tokens)
        return self.sketch.row(rows.flatten(self.lanes(ref)), self.form(ref).dtype), rows

    def follow_view(self, event: Event) -> bool:
        """Whether the op only views or casts a weight, or hands a state on as it is."""
        refs, name = refs_in(event.arguments, event.named), _name(event.function)
        if not refs or not isinstance(event.result, Ref) or any(self._is_unknown(ref) for ref in refs):
            return False
        first = self.peek(refs[0])
        if isinstance(first, State):
            rewrites = name == "copy_" and isinstance(second := self.peek(refs[1]), State) and second == first
            if rewrites or name in _KEEP_A_STATE:
                self._known[event.result] = first
                return True
        views = (
            event.function.is_view
            and name != "as_strided"
            and self.form(event.result).dtype == self.form(refs[0]).dtype
        )
        if (
            isinstance(first, Weight)
            and len(refs) == 1
            and (views or (name in CASTS and self._is_exact(refs[0], self.form(event.result).dtype)))
        ):
            arguments, named = thaw(event.arguments, lambda _: None), thaw(event.named, lambda _: None)
            # Such a view has the step's size.
            if all(size % self.sketch.tokens for size in self.form(event.result).shape):
                self._known[event.result] = Weight(first.slot, (*first.ops, (event.function, arguments[1:], named)))
                return True
        return False

    def move(self, event: Event) -> None:
        """Do to the lanes what the op does to the numbers."""
        outs, function = refs_in(event.result), _FOR_TWINS.get(_name(event.function), event.function)
        try:
            moved = function(*thaw(event.arguments, self.lanes), **thaw(event.named, self.lanes))
        except RuntimeError:  # lanes that stand for nothing known have no memory to view
            for ref in refs_in(event.arguments):
                self.require_known(ref)
            raise UntraceableError("it takes an unusual view") from None
        for ref, lanes in zip(outs, moved if isinstance(moved, list | tuple) else [moved], strict=True):
            if event.function.is_view:
                self._known[ref] = lanes
            else:
                self.assign(ref, lanes)

    def cast(self, ref: Ref, dtype: torch.dtype) -> Tensor:
        if dtype == torch.bool and self.form(ref).dtype != dtype:
            return self.sketch.map("equal", dtype, self.sketch.map("equal", dtype, self.lanes(ref), 0), 0)
        if not self._is_exact(ref, dtype):
            raise UntraceableError(f"it rounds to {dtype}")
        return self.lanes(ref)

    def _is_exact(self, ref: Ref, dtype: torch.dtype) -> bool:
        """Rounding to the model's own half precision is only a loss. Any other rounding may be meant."""
        source = self.form(ref).dtype
        if source not in EXACT or dtype not in EXACT:
            return source == dtype
        return dtype in (source, torch.float32, self._dtype) or (source not in DTYPES and dtype != torch.bool)

    def _is_unknown(self, ref: Ref) -> bool:
        return ref not in self._known and self.form(ref).slot is None

    def _load(self, weight: Weight) -> Tensor:
        if weight.slot not in self._loaded:
            base = self.base(weight)
            size = math.prod(base.shape)
            if not (is_contiguous(base) and 0 < size <= _MOST_LOADED):
                raise UntraceableError("it computes with a large or unusual weight")
            slot: Any = weight.slot
            self.sketch.add(Load(out := self.sketch.value(size, base.dtype), slot))
            self._loaded[weight.slot] = self.sketch.lanes(out, per_token=False).view(base.shape)
        return self._loaded[weight.slot]


def is_contiguous(form: Form) -> bool:
    """And in a dtype that the kernels read."""
    return (
        form.plain
        and form.dtype in DTYPES
        and torch.empty_strided(form.shape, form.strides, device="meta").is_contiguous()
    )


def _name(function: Any) -> str:
    return str(function.overloadpacket.__name__)
