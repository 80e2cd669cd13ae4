"""From a layer's trace to its steps.

What the vocabulary lacks falls back by degrees: first the one op runs as torch, then the module around it, and only
then the whole layer.
"""

import inspect
from typing import Any, NamedTuple

import torch

from pagedllm.models.programs import pairs, products
from pagedllm.models.programs.calls import Callee, Rows, Weight
from pagedllm.models.programs.events import Event, Ref, Slot, Span, Trace, leaves, refs_in, thaw
from pagedllm.models.programs.lanes import MixesTokensError, UntraceableError
from pagedllm.models.programs.tape import ESCAPE, LITERAL
from pagedllm.models.programs.twins import CASTS, EXACT, Twins
from pagedllm.models.programs.vocabulary import Rules
from pagedllm_kernels import DTYPES
from pagedllm_kernels.program import Call, Value

# They only move numbers about, as views do.
_MOVES = {"cat", "stack", "clone", "_unsafe_view", "repeat", "flip", "roll", "unsafe_split", "unsafe_split_with_sizes"}
# Their results depend on how memory is laid out.
_REINTERPRETS = {"as_strided", "view.dtype", "_conj", "_neg_view"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1, "zero": 0}
_FILLS_WITH_LAST = {"full", "full_like", "new_full", "fill", "scalar_tensor"}
_EMPTIES = {"empty", "empty_like", "new_empty"}
# Sums and products of integers may outgrow fp32, and these cannot.
_FOR_INTEGERS = {"gather", "scatter", "where", "masked_fill", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
_GIVE_PLACES = {"argmax", "argmin", "sort", "topk", "max", "min"}
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Lowered(NamedTuple):
    inputs: dict[Ref, tuple[Value, Rows]]
    steps: list[Any]
    outputs: dict[Ref, tuple[Value, Rows]]


def lower(trace: Trace) -> Lowered:
    """Raises `UntraceableError`, with the reason, if the layer must run its own code."""
    return _Lowering(trace).layer()


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._forms = trace, trace.forms
        self._twins = Twins(trace)
        self._sketch = self._twins.sketch

    def layer(self) -> Lowered:
        call, twins = self._trace.call, self._twins
        inputs = {ref: found for ref in refs_in(call.arguments, call.named) if (found := twins.take_in(ref))}
        if self._trace.remembers:
            raise UntraceableError("a module in it changes its own attributes")
        self._inside(call)
        if any(isinstance(leaf, Slot) for _, leaf in leaves(call.result)):
            raise UntraceableError("it returns more than tensors")
        outputs: dict[Ref, tuple[Value, Rows]] = {}
        for ref in refs_in(call.result):
            value, rows = twins.give_out(ref)
            if any(value == given for given, _ in (*inputs.values(), *outputs.values())):
                raise UntraceableError("it returns a tensor that it was given")
            outputs[ref] = value, rows
        return Lowered(inputs, self._sketch.steps, outputs)

    def _inside(self, span: Span) -> None:
        for event in span.inside:
            if isinstance(event, Span):
                self._module(event)
            else:
                self._event(event)

    def _module(self, span: Span) -> None:
        try:
            self._inside(span)
            for ref in refs_in(span.result):
                self._twins.require_known(ref)
        except UntraceableError as error:
            if not span.separable or _attends(span):
                raise
            self._twins.forget(_made_in(span, self._trace))
            try:
                self._call(span.name, span, f"{span.name}, as {error}")
            except UntraceableError:
                raise error.copy() from None

    def _event(self, event: Event) -> None:
        function = event.function
        if function == ESCAPE:
            raise UntraceableError(f"it reaches past torch's ops, with {event.arguments.items[0][1]}")
        if function == LITERAL:
            lanes = [self._sketch.lane_of(number) for _, number in event.arguments.items]
            return self._twins.assign(event.result, torch.tensor(lanes, device="cpu"))
        if isinstance(function, str):
            return products.lower_ours(self._twins, event)
        name, refs = function.overloadpacket.__name__, refs_in(event.arguments, event.named, event.result)
        if function.namespace != "aten" or self._goes_by_values(event) or not refs_in(event.result):
            raise UntraceableError(f"it calls {name}")
        if not all(self._forms[ref.number].plain for ref in refs):
            raise UntraceableError("it computes with a tensor of a special kind, or on another device")
        if self._twins.follow_view(event):
            return None
        if function.is_view or function._schema.is_mutable:
            # Another tensor shares these numbers, so a failure cannot be left to whoever reads the result.
            return self._known_op(name, event)
        try:
            try:
                self._known_op(name, event)
            except MixesTokensError:
                raise
            except UntraceableError as error:
                self._torch_op(name, event, error)
        except UntraceableError as error:
            # It matters only if somebody reads it. Routers also compute statistics for training.
            for ref in refs_in(event.result):
                self._twins.give_up(ref, error)
        return None

    def _goes_by_values(self, event: Event) -> bool:
        """Whether it gives Python a number, has a size that depends on the numbers, or draws at random."""
        if event.function is torch.ops.aten.index.Tensor:
            return any(self._forms[ref.number].dtype == torch.bool for ref in refs_in(event.arguments))
        return bool(_UNREPEATABLE & set(event.function.tags))

    def _known_op(self, name: str, event: Event) -> None:
        function, twins, outs = event.function, self._twins, refs_in(event.result)
        if products.lower_matmul(twins, name, event):
            return
        in_place = function._schema.is_mutable
        reshapes = torch.Tag.inplace_view in function.tags
        if _REINTERPRETS & {name.rstrip("_"), function.__name__} or (in_place and not name.endswith("_")):
            raise UntraceableError(f"it calls {name}")
        if reshapes or (in_place and not twins.is_writable(outs[0])):
            raise UntraceableError(f"it changes a weight, a state, an input or a shape in place, with {name}")
        if function.is_view or name in _MOVES:
            return twins.move(event)
        results = self._compute(name.removesuffix("_"), event)
        for ref, lanes in zip(outs, results if isinstance(results, tuple) else (results,), strict=True):
            (twins.overwrite if in_place else twins.assign)(ref, lanes)

    def _compute(self, name: str, event: Event) -> Any:
        sketch, form = self._sketch, self._forms[refs_in(event.result)[0].number]
        given = refs_in(event.arguments, event.named)
        dtypes = [self._forms[ref.number].dtype for ref in given]
        if name == "mul" and dtypes == [torch.complex64] * 2:
            for ref in given:
                self._twins.require_known(ref)
            return pairs.multiply(sketch, *map(self._twins.lanes, given))
        if unusual := {form.dtype, *dtypes} - set(EXACT):
            raise UntraceableError(f"it computes in {unusual.pop()}")
        if name in _FILLS or name in _EMPTIES:
            return sketch.filled(_FILLS.get(name, UntraceableError("it reads memory that it never wrote")), form.shape)
        last = event.arguments.items[-1][1] if event.arguments.items else None
        if name in _FILLS_WITH_LAST and not isinstance(last, Ref):
            return sketch.filled(torch.tensor(last, dtype=form.dtype, device="cpu").item(), form.shape)
        if name in CASTS or name in ("copy", "fill"):
            return self._twins.cast(event.arguments.items[name not in CASTS][1], form.dtype).expand(form.shape)
        rule = Rules(sketch, form.dtype).find(name)
        if rule is None or not (form.dtype in (*DTYPES, torch.bool) or name in _FOR_INTEGERS):
            raise UntraceableError(f"it calls {name}")
        arguments, named = thaw(event.arguments, self._twins.lanes), thaw(event.named, self._twins.lanes)
        if form.dtype == torch.bool and name in ("add", "sum"):
            raise UntraceableError("it adds truth values")
        try:
            inspect.signature(rule).bind(*arguments, **named)
        except TypeError:
            raise UntraceableError(f"it calls {name} with unusual arguments") from None
        return rule(*arguments, **named)

    def _torch_op(self, name: str, event: Event, error: UntraceableError) -> None:
        sizes = [leaf for _, leaf in leaves(event.arguments) + leaves(event.named) if type(leaf) is int and leaf > 0]
        dtypes = {self._forms[ref.number].dtype for ref in refs_in(event.result)}
        if any(size % self._sketch.tokens == 0 for size in sizes):
            raise error.copy()
        if not (dtypes <= {*DTYPES, torch.bool} or name in _GIVE_PLACES):
            raise error.copy()
        try:
            self._call(event.function, event, name)
        except MixesTokensError:
            # It may only be routing by what was counted over all tokens, which changes no answer.
            raise error.copy() from None

    def _call(self, function: Any, event: Event | Span, label: str) -> None:
        twins, given = self._twins, leaves(event.arguments) + leaves(event.named)
        if any(isinstance(leaf, Slot) for _, leaf in given):
            raise UntraceableError("it passes more than tensors and constants")
        if any(not isinstance(leaf, Ref | None) for _, leaf in leaves(event.result)):
            raise UntraceableError("it gives Python a number, which may be another next time")
        refs = dict.fromkeys(refs_in(event.arguments, event.named))
        weights = {ref: found for ref in refs if isinstance(found := twins.peek(ref), Weight)}
        inputs = {ref: twins.give_out(ref) for ref in refs if ref not in weights}
        if not inputs:
            raise UntraceableError(f"it calls {label}")
        results, outs = [], []
        for path, ref in leaves(event.result):
            # A module may also return what is of no token, which matters only if somebody reads it.
            if isinstance(ref, Ref) and (made := twins.take_in(ref)):
                outs.append(made[0])
                results.append((path, made[1]))
        forms = {ref: rows for ref, (_, rows) in inputs.items()}
        callee: Any = Callee(function, event.arguments, event.named, forms, weights, tuple(results))
        self._sketch.add(Call(tuple(outs), tuple(value for value, _ in inputs.values()), callee, label))


def _attends(span: Span) -> bool:
    return any(_attends(each) if isinstance(each, Span) else each.function == "attend" for each in span.inside)


def _made_in(span: Span, trace: Trace) -> list[Ref]:
    given = refs_in(span.arguments, span.named)
    found = [
        ref
        for each in span.inside
        for ref in (_made_in(each, trace) if isinstance(each, Span) else refs_in(each.result))
    ]
    return [ref for ref in found if ref not in given and trace.forms[ref.number].origin == "made"]
