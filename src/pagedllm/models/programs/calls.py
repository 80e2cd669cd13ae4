"""Handing a part of a layer back to torch: one op, or a whole module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm.models.layers import attention
from pagedllm.models.programs.events import Group, Ref, Slot, thaw
from pagedllm.models.programs.lanes import UntraceableError


class Rows(NamedTuple):
    """Where a tensor has its tokens: its shape is `before`, then the tokens times `each`, then `after`."""

    before: tuple[int, ...]
    each: int
    after: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], tokens: int) -> "Rows":
        dims = [dim for dim, size in enumerate(shape) if size % tokens == 0]
        if len(dims) != 1 or 0 in shape or shape[dims[0]] // tokens % tokens == 0:
            raise UntraceableError("a tensor has no dimension for the tokens, or several")
        return cls(tuple(shape[: dims[0]]), shape[dims[0]] // tokens, tuple(shape[dims[0] + 1 :]))

    @property
    def width(self) -> int:
        return math.prod((*self.before, self.each, *self.after))

    def flatten(self, tensor: Tensor) -> Tensor:
        """To `[tokens, width]`. A complex number takes two columns."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if math.prod(self.before) > 1:
            tensor = tensor.unflatten(len(self.before), (-1, self.each)).movedim(len(self.before), 0)
        return tensor.reshape(-1, self.width)

    def restore(self, rows: Tensor) -> Tensor:
        if math.prod(self.before) > 1:
            rows = rows.reshape(-1, *self.before, self.each, *self.after).movedim(0, len(self.before))
        return rows.reshape(*self.before, -1, *self.after)


class Weight(NamedTuple):
    """A view or a cast of one of the layer's tensors. It is made anew each time, as the memory may be replaced."""

    slot: Slot
    ops: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...] = ()

    def of(self, tensor: Tensor) -> Tensor:
        for function, arguments, named in self.ops:
            tensor = function(tensor, *arguments, **named)
        return tensor


class Callee(NamedTuple):
    """A `Call`'s function, before it has a layer."""

    function: Any  # an op, or the name of a module in the layer
    arguments: Group
    named: Group
    inputs: dict[Ref, Rows]
    weights: dict[Ref, Weight]
    results: tuple[tuple[tuple[Any, ...], Rows], ...]  # each with the keys that lead to it

    def bound(self, layer: Any, parts: Sequence[Any]) -> Callable[..., list[Tensor]]:
        function = layer.get_submodule(self.function) if isinstance(self.function, str) else self.function

        def call(*rows: Tensor) -> list[Tensor]:
            step = attention.current_step()
            given = {ref: weight.of(parts[weight.slot.number]) for ref, weight in self.weights.items()}
            for (ref, form), each in zip(self.inputs.items(), rows, strict=True):
                given[ref] = form.restore(step.cleared(each)).contiguous()
            result = function(*thaw(self.arguments, given.get), **thaw(self.named, given.get))
            results = [form.flatten(follow(result, path)) for path, form in self.results]
            if any(len(each) != len(rows[0]) for each in results):
                raise RuntimeError(f"{self.function} gave a result without a row for each token, unlike in its trace.")
            return results

        return call


def follow(item: Any, path: Sequence[Any]) -> Any:
    for key in path:
        item = item[key]
    return item
