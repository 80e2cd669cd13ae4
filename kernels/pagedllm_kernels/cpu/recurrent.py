"""The recurrent steps, which `program.py` defines. Inputs and results are plain fp32 `[tokens, width]`.

Every token reads its past in the state's own type, so the bits do not depend on where a step ends.
"""

import functools
from typing import Any

import torch
from numpy import float32
from torch import Tensor

from pagedllm_kernels.cpu.launches import Argument, Op
from pagedllm_kernels.cpu.narrowing import store_rounded
from pagedllm_kernels.cpu.simd import (
    ELEMENTS,
    FP32,
    INT32,
    LANES,
    advance,
    compiled,
    fma,
    load,
    parts,
    pointer,
    read,
    scratch,
    splat,
    store,
    write,
)
from pagedllm_kernels.cpu.threads import claim, compile_kernel

# A task takes so many columns of a convolution, or of one head's state.
_COLUMNS = 128
# A convolution's last inputs lie in a ring of so many rows.
_RING = 64
_RING_VALUES = _RING * _COLUMNS


def convolve_op(
    x: Argument,
    weight: Argument,
    bias: Argument,
    state: Argument,
    out: Argument,
    starts: Argument,
    seats: Argument,
    requests: Argument,
    like_weight: Tensor,
    like_state: Tensor,
) -> Op:
    """`bias` is zero for none, and has the weight's dtype. `out` may be `x`."""
    (width, _, taps), kept = like_weight.shape, like_state.shape[2]
    if like_state.shape[1] != width or not taps - 1 <= kept < _RING:
        raise ValueError(
            f"A convolution by {list(like_weight.shape)} needs a state of {width} columns with {taps - 1} to "
            f"{_RING - 1} inputs each, not {list(like_state.shape[1:])}."
        )
    kernel = _convolve(like_weight.dtype, like_state.dtype)
    return Op(kernel, (x, weight, bias, state, out, starts, seats, requests, width, taps, kept))


def delta_rule_op(
    query: Argument,
    key: Argument,
    value: Argument,
    decay: Argument,
    rate: Argument,
    state: Argument,
    out: Argument,
    starts: Argument,
    seats: Argument,
    requests: Argument,
    decay_width: int,
    like_state: Tensor,
) -> Op:
    _, heads, key_dim, value_dim = like_state.shape
    if decay_width not in (heads, heads * key_dim):
        raise ValueError(f"A decay is {heads} or {heads * key_dim} wide for this state, not {decay_width}.")
    places = (query, key, value, decay, rate, state, out, starts, seats)
    return Op(_delta_rule(like_state.dtype), (*places, requests, heads, key_dim, value_dim, decay_width // heads))


@functools.cache
def _convolve(weight_dtype: torch.dtype, state_dtype: torch.dtype) -> Any:
    weight_element, state_element = ELEMENTS[weight_dtype], ELEMENTS[state_dtype]

    def convolve(args: Any) -> None:
        weight, bias = pointer(args[2], weight_element), pointer(args[3], weight_element)
        starts, seats, requests = pointer(args[6], INT32), pointer(args[7], INT32), args[8]
        width, taps, kept = args[9], args[10], args[11]
        # Both are turned, so that a vector holds one tap or one token of many columns.
        factors, ring = scratch(_RING_VALUES, FP32), scratch(_RING_VALUES, state_element)
        biases = scratch(_COLUMNS, FP32)
        first = claim(args) * _COLUMNS
        while first < width:
            columns = min(_COLUMNS, width - first)
            for column in range(columns):
                biases[column] = read(bias, first + column) if args[3] else FP32
            for tap in range(taps):
                for column in range(columns):
                    factors[tap * _COLUMNS + column] = read(weight, (first + column) * taps + tap)
            for request in range(requests):
                start, end = starts[request], starts[request + 1]
                if start == end:
                    continue
                state = advance(pointer(args[4], state_element), (seats[request] * width + first) * kept)
                for age in range(kept):
                    row = _in_ring(ring, start - kept + age)
                    for column in range(columns):
                        row[column] = state[column * kept + age]
                for token in range(start, end):
                    place = token * width + first
                    x, out = advance(pointer(args[1], FP32), place), advance(pointer(args[5], FP32), place)
                    _convolve_token(x, out, columns, ring, token, factors, biases, taps)
                for age in range(kept):
                    row = _in_ring(ring, end - kept + age)
                    for column in range(columns):
                        state[column * kept + age] = row[column]
            first = claim(args) * _COLUMNS

    convolve.__name__ += str(weight_dtype).replace("torch.", "_")
    return compile_kernel(convolve, state_dtype)


@compiled
def _in_ring(ring: Any, token: int) -> Any:
    return advance(ring, (token & (_RING - 1)) * _COLUMNS)


@compiled
def _convolve_token(
    x: Any, out: Any, columns: int, ring: Any, token: int, factors: Any, biases: Any, taps: int
) -> None:
    whole, newest = columns // LANES * LANES, _in_ring(ring, token)
    for column in range(0, whole, LANES):
        store_rounded(newest, column, load(x, column))
        sums = load(biases, column)
        for tap in range(taps):
            sums = sums + load(_in_ring(ring, token + 1 - taps + tap), column) * load(factors, tap * _COLUMNS + column)
        store(out, column, sums)
    for column in range(whole, columns):
        write(newest, column, x[column])
        out[column] = biases[column]
        for tap in range(taps):
            out[column] += read(_in_ring(ring, token + 1 - taps + tap), column) * factors[tap * _COLUMNS + column]


@functools.cache
def _delta_rule(dtype: torch.dtype) -> Any:
    element = ELEMENTS[dtype]

    def delta_rule(args: Any) -> None:
        query, key, value = pointer(args[1], FP32), pointer(args[2], FP32), pointer(args[3], FP32)
        decay, rate, out = pointer(args[4], FP32), pointer(args[5], FP32), pointer(args[7], FP32)
        starts, seats, requests = pointer(args[8], INT32), pointer(args[9], INT32), args[10]
        heads, key_dim, value_dim, decays = args[11], args[12], args[13], args[14]
        blocks, task = parts(value_dim, _COLUMNS), claim(args)
        while task < requests * heads * blocks:
            request, head, first = task // blocks // heads, task // blocks % heads, task % blocks * _COLUMNS
            state = advance(pointer(args[6], element), (seats[request] * heads + head) * key_dim * value_dim + first)
            for token in range(starts[request], starts[request + 1]):
                row = token * heads + head
                _delta_token(
                    advance(query, row * key_dim), advance(key, row * key_dim), advance(value, row * value_dim + first),
                    advance(decay, row * decays), decays > 1, rate[row], state, advance(out, row * value_dim + first),
                    key_dim, value_dim, min(_COLUMNS, value_dim - first),
                )  # fmt: skip
            task = claim(args)

    return compile_kernel(delta_rule, dtype)


@compiled
def _delta_token(
    query: Any,
    key: Any,
    value: Any,
    decay: Any,
    decay_step: bool,
    rate: float32,
    state: Any,
    out: Any,
    key_dim: int,
    value_dim: int,
    columns: int,
) -> None:
    """Two passes, each in the order of memory. The second finds the head's state in the cache."""
    deltas, sums, whole = scratch(_COLUMNS, FP32), scratch(_COLUMNS, FP32), columns // LANES * LANES
    for column in range(columns):
        deltas[column], sums[column] = value[column], 0
    for index in range(key_dim):
        row, factor = advance(state, index * value_dim), key[index] * decay[index * decay_step]
        for column in range(0, whole, LANES):
            store(deltas, column, fma(load(row, column), splat(-factor), load(deltas, column)))
        for column in range(whole, columns):
            deltas[column] -= read(row, column) * factor
    for column in range(columns):
        deltas[column] *= rate
    for index in range(key_dim):
        row, kept, added, asked = advance(state, index * value_dim), decay[index * decay_step], key[index], query[index]
        for column in range(0, whole, LANES):
            vector = fma(load(deltas, column), splat(added), load(row, column) * splat(kept))
            store_rounded(row, column, vector)
            store(sums, column, fma(vector, splat(asked), load(sums, column)))
        for column in range(whole, columns):
            number = read(row, column) * kept + deltas[column] * added
            write(row, column, number)
            sums[column] += number * asked
    for column in range(columns):
        out[column] = sums[column]
