"""The trials of attention, and of writing keys and values."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm_kernels import gpu, reference
from pagedllm_kernels.contract import FP8, AttentionBatch, SharedPrefixes
from pagedllm_kernels.gpu.attention import MOST_SPLIT_TOKENS
from pagedllm_kernels.gpu.tiles import tiles_in
from pagedllm_kernels.selfcheck.needs import AttentionShape
from pagedllm_kernels.selfcheck.tolerance import difference
from pagedllm_kernels.selfcheck.trial import (
    ATTENTION,
    KV_WRITE,
    UNSPLIT_ATTENTION,
    Inputs,
    Judge,
    Trial,
    is_interpreted,
)

Cache = tuple[Tensor, Tensor]


class Case(NamedTuple):
    """One step."""

    requests: list[tuple[int, int]]  # each one's tokens in the step, and in its context
    graph: tuple[int, int] | None = None  # the tokens and requests that it is padded to
    groups: tuple[tuple[int, ...], ...] = ()  # of requests that share a prefix


_PREFIX = 256  # whole pages, of any size
_LONG = MOST_SPLIT_TOKENS + 88
_MEMBERS = [(1, _PREFIX + 1 + 37 * n) for n in range(40)]
_ON_A_CARD = (
    Case([(1, 4100)]),
    Case([(1, 1), (1, 17), (1, 700), (1, 2049), (1, 64)], graph=(8, 8)),
    Case([(1, 4100), *((1, 1 + 3 * n) for n in range(139))], graph=(256, 256)),
    Case([*_MEMBERS, (1, 90)], graph=(48, 48), groups=((1, 3), tuple(range(4, 40)))),
    Case([(4, 1500), (1, 33), (7, 7)], graph=(16, 16)),
    Case([(1, 900), (5, 130), (300, 300), (150, 1200)], graph=(512, 256)),
    Case([(_LONG, _LONG + 200)]),
    Case([*_MEMBERS[:3], (1, 4100), (_LONG, _LONG), (90, 400)], groups=((0, 2),)),
)
_INTERPRETED = (Case([*_MEMBERS[:2], (3, 5)], graph=(6, 4), groups=((0, 1),)),)


@dataclass(frozen=True)
class AttentionTrial(Trial):
    shape: AttentionShape
    unsplit: bool

    @property
    def kernels(self) -> tuple[str, ...]:
        return (UNSPLIT_ATTENTION if self.unsplit else ATTENTION,)

    def run(self, judge: Judge) -> None:
        shape, inputs = self.shape, Inputs(self.device)
        cases = _INTERPRETED if is_interpreted() else _ON_A_CARD
        longest = max(length for case in cases for _, length in case.requests)
        cache = random_cache(inputs, shape, 1 + tiles_in(longest, shape.page_size))
        for part in cache:
            part[0] = torch.nan  # the page that no request holds
        # Kernels take these as plain numbers. The model's own would change little in contexts as short as ours.
        options: dict[str, Any] = {
            "scale": 2 / shape.query_dim**0.5,
            "window": longest * 5 // 8 if shape.windowed else None,
            "softcap": 3.0 if shape.capped else None,
            "chunked": shape.chunked,
            "sinks": inputs.normal(shape.heads, dtype=torch.float32, mean=3) if shape.sinks else None,
            "slopes": inputs.normal(shape.heads, dtype=torch.float32, spread=0.02).abs() if shape.slopes else None,
        }
        for case in cases:
            self._attend(judge, inputs, case, cache, options)

    def _attend(self, judge: Judge, inputs: Inputs, case: Case, cache: Cache, options: dict[str, Any]) -> None:
        shape, live = self.shape, sum(count for count, _ in case.requests)
        query = inputs.normal(case.graph[0] if case.graph else live, shape.heads, shape.query_dim, dtype=shape.dtype)
        batch = make_batch(inputs, case, len(cache[0]), shape.page_size)
        judge.hold(
            self.kernels[0],
            lambda: gpu.paged_attention(query, *cache, batch, invariant=self.unsplit, **options)[:live],
            lambda: reference.paged_attention(query, *cache, batch, **options)[:live],
            functools.partial(difference, dtype=shape.dtype),
        )


@dataclass(frozen=True)
class WriteTrial(Trial):
    shape: AttentionShape
    KERNELS = (KV_WRITE,)

    def run(self, judge: Judge) -> None:
        shape, inputs, tokens = self.shape, Inputs(self.device), 5 if is_interpreted() else 300
        cache, slots = cache_and_slots(inputs, shape, tokens)
        # Heads first, as a model's own layer leaves them.
        key, value = (
            inputs.normal(shape.kv_heads, tokens, dim, dtype=shape.dtype).transpose(0, 1)
            for dim in (shape.key_dim, shape.value_dim)
        )

        def written(write_kv: Callable[..., None]) -> Cache:
            copy = copy_of(cache)
            write_kv(key, value, *copy, slots)
            return copy

        compare = functools.partial(any_difference, dtype=shape.dtype)
        judge.hold(KV_WRITE, lambda: written(gpu.write_kv), lambda: written(reference.write_kv), compare)


def any_difference(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...], dtype: torch.dtype) -> str:
    return max(difference(*pair, dtype) for pair in zip(actual, expected, strict=True))


def random_cache(inputs: Inputs, shape: AttentionShape, pages: int) -> Cache:
    keys, values = (
        inputs.normal(pages, shape.kv_heads, shape.page_size, dim, dtype=shape.dtype).to(
            FP8 if shape.fp8 else shape.dtype
        )
        for dim in (shape.key_dim, shape.value_dim)
    )
    return keys, values


def copy_of(cache: Cache) -> Cache:
    return cache[0].clone(), cache[1].clone()


def cache_and_slots(inputs: Inputs, shape: AttentionShape, tokens: int) -> tuple[Cache, Tensor]:
    """The slots are scattered, and the last of several is padding."""
    pages = 1 + tiles_in(tokens, shape.page_size)
    slots = inputs.order(pages * shape.page_size)[:tokens]
    slots[max(1, tokens - 1) :] = -1
    return random_cache(inputs, shape, pages), slots


def make_batch(inputs: Inputs, case: Case, pages: int, page_size: int) -> AttentionBatch:
    """All requests read the same pages, each in an order of its own. Past its context, a table names page 0."""
    spare = case.graph[1] - len(case.requests) if case.graph else 0
    counts, lengths = zip(*case.requests, *[(0, 0)] * spare, strict=True)
    table = inputs.integers(len(counts), pages, low=1, high=pages).int()
    held = inputs.int32([tiles_in(length, page_size) for length in lengths])
    table.masked_fill_(torch.arange(pages, device=inputs.device) >= held[:, None], 0)
    members = [member for group in case.groups for member in group]
    for first, *others in case.groups:
        table[others, : _PREFIX // page_size] = table[first, : _PREFIX // page_size].clone()
    shared = SharedPrefixes(
        inputs.int32([_PREFIX * (request in members) for request in range(len(counts))]),
        inputs.int32(members + [0] * (len(counts) - len(members))),
        inputs.int32([0, *itertools.accumulate(map(len, case.groups)), len(members)]),  # the last group is empty
    )
    return AttentionBatch(
        inputs.int32([0, *itertools.accumulate(counts)]),
        inputs.int32(lengths),
        inputs.int32(range(len(counts))[::-1]),
        table.flip(0),
        # A graph with prompts holds for any split of its tokens.
        case.graph[0] if case.graph and max(counts) > 1 else max(counts),
        shared if members else None,
    )
