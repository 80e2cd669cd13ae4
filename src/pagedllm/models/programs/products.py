"""The events that become steps of their own: products, attention and recurrences."""

from typing import Any

import torch

from pagedllm.models.programs.calls import Weight
from pagedllm.models.programs.events import Event, Ref, thaw
from pagedllm.models.programs.lanes import UntraceableError
from pagedllm.models.programs.twins import State, Twins, is_contiguous
from pagedllm_kernels import Linear
from pagedllm_kernels.program import Attend, Convolve, DeltaRule, ExpertProduct, Product, Value


def lower_ours(twins: Twins, event: Event) -> None:
    form, sketch = twins.form(event.result), twins.sketch
    if not form.plain:
        raise UntraceableError("its parts lie on several devices")
    arguments, named = thaw(event.arguments, lambda leaf: leaf), thaw(event.named, lambda leaf: leaf)
    if event.function == "linear":
        return _product(twins, arguments[0], arguments[1], event.result)
    if form.shape[0] != sketch.tokens:
        raise UntraceableError("its experts or its recurrence do not take one row for each token")
    out = sketch.value(torch.Size(form.shape[1:]).numel(), form.dtype)
    sketch.add(_STEPS[event.function](twins, out, *arguments, **named))
    return twins.assign(event.result, sketch.lanes(out))


def lower_matmul(twins: Twins, name: str, event: Event) -> bool:
    """Whether it is a product with a whole weight outside a linear module, as in a router."""
    if name not in ("mm", "addmm") or event.named.items:
        return False
    *biases, x, second = (leaf for _, leaf in event.arguments.items)
    if not isinstance(weight := twins.peek(second), Weight) or len((base := twins.base(weight)).shape) != 2:
        return False
    view = twins.layout(weight, torch.empty(base.shape, device="meta"))
    depth, columns = view.shape
    transposed = view.stride() == (columns, 1) and view.shape == base.shape
    whole = transposed or (view.stride() == (1, depth) and view.shape == base.shape[::-1])
    if not (whole and is_contiguous(base)) or depth % 16 or (transposed and columns % 16):
        return False
    slot: Any = weight.slot
    _product(twins, x, Linear(slot, None, transposed), event.result)
    for bias in biases:
        dtype = twins.form(event.result).dtype
        twins.assign(event.result, twins.sketch.map("add", dtype, twins.lanes(event.result), twins.lanes(bias)))
    return True


def _product(twins: Twins, x: Ref, part: Any, result: Ref) -> None:
    sketch, given, made = twins.sketch, twins.form(x), twins.form(result)
    (row,), count, lanes_of = sketch.arrange(twins.lanes(x).reshape(-1, given.shape[-1]))
    if count != 1:
        raise UntraceableError("a linear takes several rows for each token")
    value = sketch.held(row, given.shape[-1], given.dtype)
    sketch.add(Product((out := sketch.value(made.shape[-1], made.dtype),), value, (part,)))
    twins.assign(result, lanes_of(out))


def _rows(twins: Twins, ref: Ref, dtype: torch.dtype | None = None, dim: int = 0) -> Value:
    return twins.sketch.row(twins.lanes(ref).movedim(dim, 0), dtype or twins.form(ref).dtype)


def _whole(twins: Twins, ref: Ref | None) -> Any:
    """The slot of the weight whose numbers are those of `ref`, in the same order."""
    if ref is None:
        return None
    if isinstance(weight := twins.peek(ref), Weight) and is_contiguous(base := twins.base(weight)):
        view = twins.layout(weight, like := torch.empty(base.shape, device="meta"))
        if view.is_contiguous() and view.numel() == like.numel():
            return weight.slot
    raise UntraceableError("it computes the weights of its attention or convolution")


def _state(twins: Twins, ref: Ref) -> Any:
    if not isinstance(state := twins.peek(ref), State):
        raise UntraceableError("it has a recurrence that the kernels lack")
    return state.slot


def _experts(twins: Twins, out: Value, x: Ref, choices: Ref, part: Any) -> ExpertProduct:
    return ExpertProduct(out, _rows(twins, x), _rows(twins, choices), part)


def _attend(
    twins: Twins, out: Value, query: Ref, *own: Ref, sinks: Ref | None = None, slopes: Ref | None = None, **more: Any
) -> Attend:
    key, value = [_rows(twins, ref, out.dtype, dim=2) for ref in own] or (None, None)
    extras = {"sinks": _whole(twins, sinks), "slopes": _whole(twins, slopes)}
    heads = twins.form(query).shape[1]
    return Attend(out, _rows(twins, query, out.dtype, dim=2), key, value, heads, out.dtype, **more, **extras)


def _convolve(twins: Twins, out: Value, x: Ref, state: Ref, weight: Ref, bias: Ref | None) -> Convolve:
    (width, taps), kept = twins.form(weight).shape, twins.form(state).shape
    fits = twins.form(x).shape[1:] == (width, 1) and kept[1] == width and kept[2] >= taps - 1
    if not fits or (bias is not None and twins.form(bias).dtype != twins.form(weight).dtype):
        raise UntraceableError("its convolution has an unusual shape")
    return Convolve(out, _rows(twins, x), _whole(twins, weight), _whole(twins, bias), _state(twins, state))


def _delta_rule(twins: Twins, out: Value, *refs: Ref) -> DeltaRule:
    query, key, value, decay, rate = (_rows(twins, ref) for ref in refs[:-1])
    _, heads, key_dim, value_dim = twins.form(refs[-1]).shape
    widths = query.width, key.width, value.width, rate.width
    if widths != (heads * key_dim, heads * key_dim, heads * value_dim, heads) or decay.width not in (heads, key.width):
        raise UntraceableError("its delta rule has an unusual shape")
    return DeltaRule(out, query, key, value, decay, rate, _state(twins, refs[-1]))


_STEPS: dict[str, Any] = {
    "expert_linear": _experts,
    "attend": _attend,
    "convolve": _convolve,
    "delta_rule": _delta_rule,
}
