"""A step is one forward pass, and one more for each kind of chunk that needs other arguments than plain tokens."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pagedllm.models.layers.attention import Extras
from pagedllm.models.layers.spans import PlacedSpan
from pagedllm.step import Chunk


def by_kind(chunks: Sequence[Chunk]) -> tuple[dict[int, Chunk], list[dict[int, Chunk]]]:
    """The plain ones, and the others of each kind, all by their place in the plan."""
    plain: dict[int, Chunk] = {}
    others: dict[object, dict[int, Chunk]] = {}
    for index, chunk in enumerate(chunks):
        if chunk.inputs or chunk.hidden:
            forms = tuple((name, rows.shape[1:], rows.dtype) for name, rows in chunk.inputs.items())
            others.setdefault((forms, repr(chunk.hidden)), {})[index] = chunk
        else:
            plain[index] = chunk
    return plain, list(others.values())


def extras_of(chunks: Sequence[Chunk], device: torch.device) -> Extras:
    """For a pass of just these, which are of one kind."""
    inputs = {name: torch.cat([chunk.inputs[name] for chunk in chunks]).to(device) for name in chunks[0].inputs}
    starts = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    spans = [
        PlacedSpan(span, request, row - chunk.start, max(span.start, chunk.start))
        for request, (chunk, row) in enumerate(zip(chunks, starts, strict=False))
        for span in chunk.spans
    ]
    return Extras(inputs, spans, chunks[0].hidden)


def hidden_states(chunks: dict[int, Chunk], extras: Extras) -> dict[int, tuple[Any, ...]]:
    """After the pass, those of each chunk."""
    if not extras.hidden:
        return {}
    sizes = [len(chunk.tokens) for chunk in chunks.values()]
    layers = [[None] * len(sizes) if layer is None else layer.split(sizes, -2) for layer in extras.hidden_states]
    return dict(zip(chunks, zip(*layers, strict=True), strict=True))
