"""Which tokens top-k, top-p, min-p and typical sampling keep, found without sorting.

A token's *distance* is how far its score lies below the best, over the temperature. Each setting keeps the tokens
within some distance, and that is found by bisection.
"""

import math
from typing import Any

import numpy as np

from pagedllm_kernels.cpu.simd import (
    FP32,
    INT32,
    LANES,
    advance,
    any_within,
    compiled,
    exp,
    lane,
    load,
    maximum,
    pointer,
    scratch,
    splat,
    store,
    total,
    where_within,
)
from pagedllm_kernels.draws import GROUP, PLACES

_TOP_K, _TOP_P, _LOG_MIN_P, _MIN_P_FIRST = (PLACES[name] for name in ("top_k", "top_p", "log_min_p", "min_p_first"))
_TYPICAL_P = PLACES["typical_p"]
_FAR, _FINITE = np.float32(np.inf), np.finfo(np.float32).max


@compiled
def weigh(distances: Any, weights: Any, spare: Any, vocab: int, padded: int, draw: Any) -> None:
    """Each token's chance of being drawn, times a constant. `spare` has room for twice `padded`, and two vectors."""
    floats, near, near_weights = pointer(draw, FP32), spare, advance(spare, padded + LANES)
    by_min_p, top_k, top_p = abs(floats[_LOG_MIN_P]), draw[_TOP_K], floats[_TOP_P]
    limit = by_min_p if draw[_MIN_P_FIRST] or top_p >= 1 else _FAR
    if 0 < top_k < vocab:
        bound = _bound_of_top_k(distances, near, near_weights, padded, top_k)
        count = _gather(distances, near, padded, bound)
        _fill(near_weights, count, np.float32(1))
        limit = min(limit, _reach(near, near_weights, count, np.float32(top_k), bound))
    mass = _exponentiate(distances, weights, padded, limit)
    if top_p < 1:
        # Even if all tokens lay beyond this, they would weigh less than what top-p drops.
        bound = min(limit, np.float32(math.log(2 * padded / ((1 - top_p) * mass))))
        count = _gather(distances, near, padded, bound)
        _exponentiate(near, near_weights, count, bound)
        limit = min(_reach(near, near_weights, count, mass * top_p, bound), by_min_p)
        mass = _keep_within(distances, weights, padded, limit)
    if floats[_TYPICAL_P]:
        _center(distances, weights, padded, mass)
        _keep_within(distances, weights, padded, _reach(distances, weights, padded, mass * floats[_TYPICAL_P], _FAR))


@compiled
def _reach(distances: Any, weights: Any, count: int, wanted: Any, bound: Any) -> Any:
    """The least distance within which the weights add up to `wanted`, or else `bound`."""
    # Floats that are not negative are in the order of their bits.
    bits = scratch(1, INT32)
    limit = pointer(bits, FP32)
    limit[0] = abs(bound)
    low, high = 0, int(bits[0])
    while low < high:
        bits[0] = middle = (low + high) >> 1
        sums = splat(0)
        for index in range(0, count, LANES):
            sums = sums + where_within(load(distances, index), limit[0], load(weights, index))
        low, high = (low, middle) if lane(total(sums), 0) >= wanted else (middle + 1, high)
    bits[0] = low
    return limit[0]


@compiled
def _bound_of_top_k(distances: Any, nearest: Any, ones: Any, padded: int, top_k: int) -> Any:
    """A distance that holds at least so many tokens, and seldom many more. It is found among a few of each group."""
    count = padded // GROUP * LANES
    for group in range(padded // GROUP):
        best = splat(-_FAR)
        for index in range(group * GROUP, (group + 1) * GROUP, LANES):
            best = maximum(splat(0) - load(distances, index), best)
        store(nearest, group * LANES, splat(0) - best)
    _fill(ones, count, np.float32(1))
    return _reach(nearest, ones, count, np.float32(top_k), _FINITE)


@compiled
def _gather(distances: Any, near: Any, padded: int, bound: Any) -> int:
    """Those within `bound`, padded to whole vectors. Returns how many that makes."""
    count = 0
    for first in range(0, padded, LANES):
        if any_within(load(distances, first), bound):
            for token in range(first, first + LANES):
                near[count] = distances[token]
                count += distances[token] <= bound
    store(near, count, splat(_FAR))
    return (count + LANES - 1) // LANES * LANES


@compiled
def _fill(values: Any, count: int, value: Any) -> None:
    for index in range(0, count, LANES):
        store(values, index, splat(value))


@compiled
def _exponentiate(distances: Any, weights: Any, count: int, limit: Any) -> Any:
    """Returns the sum of the weights."""
    sums = splat(0)
    for index in range(0, count, LANES):
        own, kept = load(distances, index), splat(0)
        if any_within(own, limit):
            kept = where_within(own, limit, exp(splat(0) - own))
        store(weights, index, kept)
        sums = sums + kept
    return lane(total(sums), 0)


@compiled
def _keep_within(distances: Any, weights: Any, count: int, limit: Any) -> Any:
    """Returns the sum of the weights."""
    sums = splat(0)
    for index in range(0, count, LANES):
        kept = where_within(load(distances, index), limit, load(weights, index))
        store(weights, index, kept)
        sums = sums + kept
    return lane(total(sums), 0)


@compiled
def _center(distances: Any, weights: Any, count: int, mass: Any) -> None:
    """Measure them from their mean instead, which is how far a token's surprise is from the entropy."""
    sums = splat(0)
    for index in range(0, count, LANES):
        own = load(distances, index)
        sums = sums + where_within(own, _FINITE, own * load(weights, index))
    mean = total(sums) / splat(mass)
    for index in range(0, count, LANES):
        own = load(distances, index)
        store(distances, index, maximum(own - mean, mean - own))
