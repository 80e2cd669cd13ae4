"""A trace as plain data. It names weights by their place, so layers of one kind have equal traces."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor, by its place in `Trace.forms`."""

    number: int


@dataclass(frozen=True, slots=True)
class Slot:
    """A weight, a state or any other object, by its place among the layer's parts."""

    number: int


@dataclass(frozen=True, slots=True)
class Group:
    """A tuple, a list or a dict."""

    kind: type
    items: tuple[tuple[Any, Any], ...]  # each with its index or key


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # "input", "made" by an event, "weight", "state", or "foreign" for one that came from nobody knows where.
    origin: str
    slot: Slot | None = None
    plain: bool = True  # it is ordinary memory on the layer's device


class Event(NamedTuple):
    """One of torch's ops, or by name one of our own."""

    function: Any
    arguments: Group
    named: Group
    result: Any


class Span(NamedTuple):
    """A call of a module."""

    name: str  # within the layer
    arguments: Group
    named: Group
    result: Any
    inside: tuple["Event | Span", ...]
    separable: bool  # it changes no input and returns no view of one, so it could run on copies


class Trace(NamedTuple):
    call: Span
    forms: tuple[Form, ...]
    tokens: int  # a prime that divides no width, so a size that it divides grows with the tokens
    dtype: torch.dtype  # that the model computes in
    remembers: bool  # one of its modules set an attribute to something other than a tensor


def leaves(item: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """All that is no group, each with the keys that lead to it."""
    if not isinstance(item, Group):
        return [(path, item)]
    return [leaf for key, inner in item.items for leaf in leaves(inner, (*path, key))]


def refs_in(*items: Any) -> list[Ref]:
    return [leaf for item in items for _, leaf in leaves(item) if isinstance(leaf, Ref)]


def thaw(item: Any, given: Any) -> Any:
    """The real containers again, with `given(leaf)` for each tensor or slot."""
    if isinstance(item, Group):
        pairs = [(key, thaw(inner, given)) for key, inner in item.items]
        return dict(pairs) if item.kind is dict else item.kind(inner for _, inner in pairs)
    return given(item) if isinstance(item, Ref | Slot) else item
