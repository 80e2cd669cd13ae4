"""Turning a plan into one packed row: first as one buffer on the host, then as views of it on the device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagedllm.models.attention import PackedRow
from pagedllm.paging import Paging
from pagedllm.runner.sampler import draws_of
from pagedllm.runner.seats import Seats
from pagedllm.runner.sharing import MOST_GROUPS, GroupFinder
from pagedllm.step import LAST_DRAWN, Chunk, Decodes
from pagedllm_kernels import AttentionBatch, Layout, SharedPrefixes
from pagedllm_kernels.draws import DRAW_WIDTH

_DRAWS = 7  # their place among the parts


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
    padded: bool = False

    @property
    def sizes(self) -> list[int]:
        """Of the buffer's parts."""
        shared = [self.requests, self.requests, MOST_GROUPS + 1] if self.shares else []
        stretch = [] if self.stretches is None else [self.tokens]
        tokens, requests = self.tokens, self.requests
        return [
            tokens,
            tokens,
            tokens * self.tables,
            self.logit_rows,
            requests + 1,
            requests,
            requests,
            self.draws * DRAW_WIDTH,
            *stretch,
            *shared,
        ]


class Packed(NamedTuple):
    shape: Shape
    parts: list[np.ndarray]
    alternatives: np.ndarray  # for each draw, how many of the likeliest tokens to report; negative for no logprobs

    def buffer(self, shape: Shape) -> np.ndarray:
        """The parts end to end, padded to `shape` with empty requests and with rows that write to no slot."""
        if shape == self.shape:
            return np.concatenate(self.parts, dtype=np.int32)
        padded = np.zeros(sum(shape.sizes), np.int32)
        start = 0
        for part, size, filler in zip(
            self.parts, shape.sizes, (0, 0, -1, 0, self.shape.tokens, 0, 0, -1, 0, 0, 0, 0), strict=False
        ):
            padded[start : start + len(part)] = part
            padded[start + len(part) : start + size] = filler
            start += size
        return padded


def pack(
    decodes: Decodes, chunks: Sequence[Chunk], seats: Seats, page_size: int, paging: Paging, finder: GroupFinder | None
) -> Packed:
    """The row's logits are those of each draw, then each chunk's scored or kept ones."""
    positions: np.ndarray
    rows, positions, tokens = (np.frombuffer(part, np.int32) for part in decodes)
    row_starts = np.arange(len(rows) + 1)
    owners, past, lengths, logit_rows, longest = rows, positions, positions + 1, row_starts[:-1], 1
    draws = logit_rows
    runs: tuple[tuple[int, int], ...] | None = () if paging.state_tokens else None
    if chunks:
        counts = np.array([1] * len(rows) + [len(chunk.tokens) for chunk in chunks])
        rows = np.concatenate((rows, [chunk.seat for chunk in chunks]))
        starts = np.concatenate((positions, [chunk.start for chunk in chunks]))
        row_starts = np.concatenate(([0], counts.cumsum()))
        tokens = np.frombuffer(b"".join([decodes.tokens, *[chunk.tokens for chunk in chunks]]), np.int32)
        owners = np.repeat(rows, counts)
        positions = np.arange(len(tokens)) + np.repeat(starts - row_starts[:-1], counts)
        past, lengths, longest = np.where(counts == 1, starts, 0), starts + counts, int(counts.max())
        if paging.state_tokens and longest > 1:
            runs = tuple((len(list(run)), count) for count, run in itertools.groupby(counts.tolist()))
        drawn, others = _logit_rows(chunks, row_starts[len(draws) :].tolist())
        draws = np.concatenate((draws, np.array(drawn, int)))
        logit_rows = np.concatenate((draws, np.array(others, int)))

    slots = (seats.pages[:, owners, positions // page_size] * page_size + positions % page_size).T.ravel()
    settings = seats.settings[owners[draws]]
    records = draws_of(settings, positions[draws], chunks)
    for chunk, start in zip(chunks, row_starts[len(decodes.seats) :], strict=False):
        if chunk.positions is not None:
            positions[start : start + len(chunk.tokens)] = chunk.positions
    # A token that is still on the device is named by its seat.
    tokens = np.where(tokens == LAST_DRAWN, -1 - owners, tokens)
    parts = [tokens, positions, slots, logit_rows, row_starts, lengths, rows, records.view(np.int32)]
    stretches = None
    if (rope := paging.rope) is not None:
        parts.append(rope.stretch(np.maximum(positions + 1, seats.first_passes[owners])))
        # Where there is only one, every step has it, and so the same graphs serve.
        stretches = tuple(sorted(set(parts[-1].tolist()) - {0})) if rope.dynamic else (rope.threshold + 1,)

    groups = [] if finder is None or len(rows) < 2 else finder.find(seats.pages[0], rows, past)
    if groups:
        shared, members = np.zeros((2, len(rows)), np.int32)
        ends = np.full(MOST_GROUPS + 1, 0)
        for index, group in enumerate(groups):
            shared[group.members] = group.pages * page_size
            ends[index + 1 :] = ends[index] + len(group.members)
            members[ends[index] : ends[index + 1]] = group.members
        parts += [shared, members, ends]
    counted = len(tokens), len(rows), len(logit_rows), len(draws), longest
    return Packed(Shape(*counted, bool(groups), len(seats.pages), runs, stretches), parts, settings["logprobs"])


def idle_buffer(shape: Shape) -> np.ndarray:
    """That of a step which is all padding, and so writes nothing."""
    nothing = np.zeros(0, np.int32)
    return Packed(shape._replace(tokens=0), [nothing] * len(shape.sizes), nothing).buffer(shape)


def draws_in(buffer: Tensor, shape: Shape) -> Tensor:
    start = sum(shape.sizes[:_DRAWS])
    return buffer[start : start + shape.sizes[_DRAWS]].view(shape.draws, DRAW_WIDTH)


def unpack(buffer: Tensor, shape: Shape, seats: Seats, embeddings: Tensor | None = None) -> PackedRow:
    """It never waits for the device, so it can be part of a graph."""
    tokens, positions, slots, logit_rows, starts, lengths, rows, _, *rest = buffer.split(shape.sizes)
    tokens = tokens.long()
    # What was drawn may be NO_TOKEN. That request has failed, but the host does not know yet.
    tokens = torch.where(tokens < 0, seats.last_drawn[(-1 - tokens).clamp_(min=0)].clamp_(min=0), tokens)
    stretch = None if shape.stretches is None else rest.pop(0)
    prefixes = SharedPrefixes(*rest) if rest else None
    layouts = [
        Layout(own, AttentionBatch(starts, lengths, rows, table, shape.longest, prefixes))
        for own, table in zip(slots.view(-1, shape.tables).T.contiguous(), seats.device_pages, strict=True)
    ]
    runs = shape.runs or ((shape.requests, 1),)
    return PackedRow(
        tokens,
        positions.long(),
        logit_rows.long(),
        layouts,
        embeddings,
        shape.padded,
        runs,
        stretch,
        shape.stretches or (),
    )


def _logit_rows(chunks: Sequence[Chunk], starts: list[int]) -> tuple[list[int], list[int]]:
    drawn: list[int] = []
    others: list[int] = []
    for chunk, start, end in zip(chunks, starts, starts[1:], strict=False):
        drawn += range(end - chunk.draws, end)
        others += range(start, start + (0 if chunk.scoring is None else len(chunk.scoring.targets)))
        others += range(end - chunk.keep, end)
    return drawn, others
