"""Choosing each row's token. One thread takes a row from its logits to its token, while that stays in its cache."""

import functools
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm_kernels.contract import DTYPES
from pagedllm_kernels.cpu.cutoffs import weigh
from pagedllm_kernels.cpu.launches import Op, launch
from pagedllm_kernels.cpu.scores import constrain, penalise, widen
from pagedllm_kernels.cpu.simd import (
    FP32,
    INT32,
    LANES,
    advance,
    any_within,
    compiled,
    lane,
    largest,
    load,
    maximum,
    pointer,
    splat,
    store,
    total,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel
from pagedllm_kernels.draws import BIASES, DRAW_WIDTH, GAP, GROUP, NO_TOKEN, PLACES, ROUNDS

_STREAM, _SEAT, _TEMPERATURE = (PLACES[name] for name in ("stream", "seat", "temperature"))
_ALLOWED, _MARKED, _COUNTS = (PLACES[name] for name in ("allowed", "marked", "counts"))
_UINT8, _UINT32 = np.uint8(0), np.uint32(0)
_GAP = np.uint64(GAP % 2**64)
_ROUNDS = tuple((np.uint64(shift), np.uint64(factor % 2**64)) for shift, factor in ROUNDS)


def sample(logits: Tensor, draws: Tensor, marks: Tensor, allowed: Tensor) -> Tensor:
    if logits.dtype not in DTYPES or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    rows, vocab = logits.shape
    if len(draws) != rows or not logits.is_cpu:
        raise ValueError(f"Cannot make {len(draws)} draws from {rows} rows of logits on {logits.device}.")
    padded = -(-vocab // GROUP) * GROUP
    own = 4 * padded + 2 * LANES
    space = torch.empty(min(rows, torch.get_num_threads()) * own, dtype=torch.float32, device="cpu")
    tokens = torch.empty(rows, dtype=torch.int32, device="cpu")
    given = logits.data_ptr(), logits.stride(0) * logits.element_size(), DTYPES.index(logits.dtype), rows, vocab, padded
    tables = marks.data_ptr(), *marks.shape, allowed.data_ptr(), *allowed.shape
    launch(Op(_kernel(), (0, space.data_ptr(), own, tokens.data_ptr(), draws.data_ptr(), *given, *tables)))
    return tokens


@functools.cache
def _kernel() -> Any:
    def draw_tokens(args: Any) -> None:
        tokens, dtype, rows, vocab, padded = pointer(args[4], INT32), args[8], args[9], args[10], args[11]
        seats, marked, masks, mask_size = args[13], args[14] - BIASES, args[16], args[17]
        row = claim(args)
        # Only a thread that has a row takes a share of the work space.
        scores = advance(pointer(args[2], FP32), claim(advance(args, 1)) * args[3] if row < rows else 0)
        while row < rows:
            draw, logits, token = advance(pointer(args[5], INT32), row * DRAW_WIDTH), args[6] + row * args[7], NO_TOKEN
            seat, mask = draw[_SEAT], draw[_ALLOWED]
            if seat >= 0 and mask < masks and (seat < seats or not (draw[_MARKED] or draw[_COUNTS])):
                marks = advance(pointer(args[12], INT32), seat * args[14])
                widen(logits, dtype, scores, vocab, padded)
                if draw[_MARKED]:
                    penalise(logits, dtype, scores, vocab, draw, marks, marked)
                if mask >= 0:
                    constrain(scores, vocab, pointer(args[15] + mask * mask_size, _UINT8), mask_size)
                token = _choose(scores, vocab, padded, draw)
                if draw[_COUNTS] and 0 <= token < marked:
                    marks[token] += 1
            tokens[row], row = token, claim(args)

    draw_tokens.__name__ += f"_{zlib.crc32(repr(PLACES).encode()):x}"  # or cached code could have another layout
    return compile_kernel(draw_tokens)


@compiled
def _choose(scores: Any, vocab: int, padded: int, draw: Any) -> int:
    peak, positive = splat(-math.inf), splat(0)
    for index in range(0, padded, LANES):
        peak = maximum(load(scores, index), peak)
        positive = positive + maximum(splat(0), load(scores, index))  # NaN if any score is
    best, temperature = largest(peak), pointer(draw, FP32)[_TEMPERATURE]
    if math.isnan(lane(total(positive), 0)) or math.isinf(lane(best, 0)):
        return NO_TOKEN
    if not temperature:
        token = 0
        while not any_within(best - load(scores, token), 0):
            token += LANES
        while scores[token] != lane(best, 0):
            token += 1
        return token
    for index in range(0, padded, LANES):
        store(scores, index, (best - load(scores, index)) / splat(temperature))
    weights = advance(scores, padded)
    weigh(scores, weights, advance(weights, padded), vocab, padded, draw)
    return _gumbel_choice(weights, scores, padded // GROUP, pointer(advance(draw, _STREAM), _UINT32))


@compiled
def _gumbel_choice(weights: Any, sums: Any, groups: int, stream: Any) -> int:
    """A group and then a token in it, with the reference's noise."""
    for group in range(groups):
        found = splat(0)
        for index in range(group * GROUP, (group + 1) * GROUP, LANES):
            found = found + load(weights, index)
        sums[group] = lane(total(found), 0)
    start = np.uint64(stream[0]) | np.uint64(stream[1]) << np.uint64(32)
    first = GROUP * _winner(sums, groups, start + np.uint64(GROUP) * _GAP)
    return first + _winner(advance(weights, first), GROUP, start)


@compiled
def _winner(weights: Any, count: int, state: Any) -> int:
    winner, best = 0, np.float32(0)
    for index in range(count):
        bits = state = state + _GAP
        if weights[index] > 0:
            for shift, factor in _ROUNDS:
                bits = (bits ^ bits >> shift) * factor
            speed = weights[index] / np.float32(-math.log((np.float64(bits >> np.uint64(12)) + 0.5) / 2.0**52))
            if speed > best:
                winner, best = index, speed
    return winner
