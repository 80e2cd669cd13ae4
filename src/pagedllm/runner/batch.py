"""Turning a plan into one packed row: first as one buffer on the host, then as views of it on the device."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagedllm.models.layers.attention import Extras, PackedRow
from pagedllm.paging import Paging
from pagedllm.runner.sampler import draws_of
from pagedllm.runner.seats import Seats
from pagedllm.runner.sharing import MOST_GROUPS, Group, GroupFinder
from pagedllm.step import LAST_DRAWN, Chunk, Decodes
from pagedllm_kernels import AttentionBatch, Layout, SharedPrefixes
from pagedllm_kernels.draws import DRAW_WIDTH


class Shape(NamedTuple):
    tokens: int
    requests: int
    logit_rows: int
    draws: int  # the first so many of those are drawn from
    longest: int  # the most tokens of one request
    shares: bool
    tables: int = 1
    runs: tuple[tuple[int, int], ...] | None = None  # as in `PackedRow`, for recurrent layers; empty if `longest` is 1
    stretches: tuple[int, ...] | None = None  # as in `PackedRow`, where RoPE depends on the length
    adapted: bool = False
    padded: bool = False

    @property
    def size(self) -> int:
        """Of its buffer."""
        return sum(_sizes(self).values())


class _Part(NamedTuple):
    size: Callable[[Shape], int | None]  # `None` where a step has no such part
    padding: Callable[[Shape], int] = lambda step: 0  # from the step's own shape


# A step's buffer, in order. Padding makes requests that own no row, and rows that write to no slot.
_PARTS = {
    "tokens": _Part(lambda shape: shape.tokens),
    "positions": _Part(lambda shape: shape.tokens),
    "slots": _Part(lambda shape: shape.tokens * shape.tables, lambda step: -1),
    "stretch": _Part(lambda shape: None if shape.stretches is None else shape.tokens),
    "adapters": _Part(lambda shape: shape.tokens if shape.adapted else None),
    "logit_rows": _Part(lambda shape: shape.logit_rows),
    "row_starts": _Part(lambda shape: shape.requests + 1, lambda step: step.tokens),
    "lengths": _Part(lambda shape: shape.requests),
    "seats": _Part(lambda shape: shape.requests),
    "draws": _Part(lambda shape: shape.draws * DRAW_WIDTH, lambda step: -1),
    "shared": _Part(lambda shape: shape.requests if shape.shares else None),
    "members": _Part(lambda shape: shape.requests if shape.shares else None),
    "group_starts": _Part(lambda shape: MOST_GROUPS + 1 if shape.shares else None),
}


@functools.lru_cache(1024)
def _sizes(shape: Shape) -> dict[str, int]:
    return {name: size for name, part in _PARTS.items() if (size := part.size(shape)) is not None}


class Packed(NamedTuple):
    shape: Shape
    parts: dict[str, np.ndarray]
    settings: np.ndarray  # for each draw, those of its seat

    def buffer(self, shape: Shape) -> np.ndarray:
        """The parts end to end, padded to `shape`."""
        if shape == self.shape:
            return np.concatenate([self.parts[name] for name in _sizes(shape)], dtype=np.int32)
        padded, start = np.empty(shape.size, np.int32), 0
        for name, size in _sizes(shape).items():
            part = self.parts.get(name, ())
            padded[start : start + len(part)] = part
            padded[start + len(part) : start + size] = _PARTS[name].padding(self.shape)
            start += size
        return padded


def pack(
    decodes: Decodes, chunks: Sequence[Chunk], seats: Seats, page_size: int, paging: Paging, finder: GroupFinder | None
) -> Packed:
    """The row's logits are those of each draw, then each chunk's scored or kept ones."""
    places: np.ndarray
    rows, places, tokens = (np.frombuffer(part, np.int32) for part in decodes)
    row_starts = np.arange(len(rows) + 1)
    owners, past, lengths, logit_rows, longest = rows, places, places + 1, row_starts[:-1], 1
    draws = logit_rows
    runs: tuple[tuple[int, int], ...] | None = () if paging.state_tokens else None
    if chunks:
        counts = np.array([1] * len(rows) + [len(chunk.tokens) for chunk in chunks])
        rows = np.concatenate((rows, [chunk.seat for chunk in chunks]))
        starts = np.concatenate((places, [chunk.start for chunk in chunks]))
        row_starts = np.concatenate(([0], counts.cumsum()))
        tokens = np.frombuffer(b"".join([decodes.tokens, *[chunk.tokens for chunk in chunks]]), np.int32)
        owners = np.repeat(rows, counts)
        places = np.arange(len(tokens)) + np.repeat(starts - row_starts[:-1], counts)
        past, lengths, longest = np.where(counts == 1, starts, 0), starts + counts, int(counts.max())
        if paging.state_tokens and longest > 1:
            runs = tuple((len(list(run)), count) for count, run in itertools.groupby(counts.tolist()))
        drawn, others = _logit_rows(chunks, row_starts[len(draws) :].tolist())
        draws = np.concatenate((draws, np.array(drawn, int)))
        logit_rows = np.concatenate((draws, np.array(others, int)))

    positions = places + seats.shifts[owners] if seats.any_shifted or chunks else places
    for chunk, start in zip(chunks, row_starts[len(decodes.seats) :], strict=False):
        if chunk.positions is not None:
            positions[start : start + len(chunk.tokens)] = chunk.positions
    settings = seats.settings[owners[draws]]
    parts = {
        "tokens": np.where(tokens == LAST_DRAWN, -1 - owners, tokens),  # one that is still on the device: its seat
        "positions": positions,
        "slots": (seats.pages[:, owners, places // page_size] * page_size + places % page_size).T.ravel(),
        "logit_rows": logit_rows,
        "row_starts": row_starts,
        "lengths": lengths,
        "seats": rows,
        "draws": draws_of(settings, places[draws], chunks).view(np.int32),
    }
    if paging.adapted:
        parts["adapters"] = seats.adapters[owners]
    stretches = None
    if (rope := paging.rope) is not None:
        parts["stretch"] = rope.stretch(np.maximum(positions + 1, seats.first_passes[owners]))
        # Where there is only one, every step has it, and so the same graphs serve.
        stretches = tuple(sorted(set(parts["stretch"].tolist()) - {0})) if rope.dynamic else (rope.threshold + 1,)
    if groups := [] if finder is None or len(rows) < 2 else finder.find(seats.pages[0], rows, past):
        parts |= _group_parts(groups, len(rows), page_size)
    counted = len(tokens), len(rows), len(logit_rows), len(draws), longest
    return Packed(Shape(*counted, bool(groups), len(seats.pages), runs, stretches, paging.adapted), parts, settings)


def idle_buffer(shape: Shape) -> np.ndarray:
    """That of a step which is all padding, and so writes nothing."""
    return Packed(shape._replace(tokens=0), {}, np.zeros(0)).buffer(shape)


def draws_in(buffer: Tensor, shape: Shape) -> Tensor:
    return _split(buffer, shape)["draws"].view(shape.draws, DRAW_WIDTH)


def unpack(buffer: Tensor, shape: Shape, seats: Seats, extras: Extras | None = None) -> tuple[PackedRow, Tensor]:
    """The row, and the records of its draws. It never waits for the device, so it can be part of a graph."""
    parts = _split(buffer, shape)
    tokens = parts["tokens"].long()
    # What was drawn may be NO_TOKEN. That request has failed, but the host does not know yet.
    tokens = torch.where(tokens < 0, seats.last_drawn[(-1 - tokens).clamp_(min=0)].clamp_(min=0), tokens)
    prefixes = SharedPrefixes(parts["shared"], parts["members"], parts["group_starts"]) if shape.shares else None
    requests = parts["row_starts"], parts["lengths"], parts["seats"]
    layouts = [
        Layout(own, AttentionBatch(*requests, table, shape.longest, prefixes))
        for own, table in zip(parts["slots"].view(-1, shape.tables).T.contiguous(), seats.device_pages, strict=True)
    ]
    row = PackedRow(
        tokens,
        parts["positions"].long(),
        parts["logit_rows"].long(),
        layouts,
        extras,
        shape.padded,
        shape.runs or ((shape.requests, 1),),
        parts.get("stretch"),
        shape.stretches or (),
        parts.get("adapters"),
    )
    return row, parts["draws"].view(shape.draws, DRAW_WIDTH)


def _split(buffer: Tensor, shape: Shape) -> dict[str, Tensor]:
    sizes = _sizes(shape)
    return dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))


def _group_parts(groups: Sequence[Group], requests: int, page_size: int) -> dict[str, np.ndarray]:
    shared, members = np.zeros((2, requests), np.int32)
    starts = np.full(MOST_GROUPS + 1, 0)
    for index, group in enumerate(groups):
        shared[group.members] = group.pages * page_size
        starts[index + 1 :] = starts[index] + len(group.members)
        members[starts[index] : starts[index + 1]] = group.members
    return {"shared": shared, "members": members, "group_starts": starts}


def _logit_rows(chunks: Sequence[Chunk], starts: list[int]) -> tuple[list[int], list[int]]:
    drawn: list[int] = []
    others: list[int] = []
    for chunk, start, end in zip(chunks, starts, starts[1:], strict=False):
        drawn += range(end - chunk.draws, end)
        if (scoring := chunk.scoring) is not None:
            others += range(start + scoring.first, start + scoring.first + len(scoring.targets))
        others += range(end - chunk.keep, end)
    return drawn, others
