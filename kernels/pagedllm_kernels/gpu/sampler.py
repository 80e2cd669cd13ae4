"""Choosing each row's token in one launch, with no sort, no scratch memory and no word to the host.

A program takes one row, and passes over it once if it is greedy, twice if it samples, and three times for top-p.
In the first pass each lane keeps its three best scores. The cutoffs of top-k and top-p nearly always lie among
those, and are then found in registers. Otherwise the search takes sixteen more passes, as it always does for
typical-p.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedllm_kernels import draws as layout
from pagedllm_kernels.addresses import cell_of
from pagedllm_kernels.gpu.cells import follow
from pagedllm_kernels.gpu.noise import waits


def _field(name: str) -> tl.constexpr:
    return tl.constexpr(layout.PLACES[name])


_STREAM, _SEAT, _TEMPERATURE, _TOP_K, _TOP_P = map(_field, ("stream", "seat", "temperature", "top_k", "top_p"))
_LOG_MIN_P, _MIN_P_FIRST, _ALLOWED, _MARKED = map(_field, ("log_min_p", "min_p_first", "allowed", "marked"))
_REPETITION, _FREQUENCY, _PRESENCE, _BANS = map(_field, ("repetition", "frequency", "presence", "bans"))
_GUESSED, _GUESS, _COUNTS, _BIASED, _TYPICAL_P = map(_field, ("guessed", "guess", "counts", "biased", "typical_p"))
_BIASES, _BIAS_SHIFT = map(tl.constexpr, (layout.BIASES, layout.BIAS_SHIFT))
_WIDTH, _GROUP, _NO_TOKEN = map(tl.constexpr, (layout.DRAW_WIDTH, layout.GROUP, layout.NO_TOKEN))
_ANSWERED, _IN_PROMPT, _STOPS = map(tl.constexpr, (layout.ANSWERED, layout.IN_PROMPT, layout.STOPS))
_TILE = tl.constexpr(4096)
# The bits of 128.0. A score that far below zero has no weight in fp32.
_WEIGHTLESS = tl.constexpr(0x43000000)


def sample(logits: Tensor, draws: Tensor, marks: Tensor, allowed: Tensor) -> Tensor:
    rows, vocab = logits.shape
    tokens = draws.new_empty(rows)
    with torch.cuda.device_of(logits):
        _sample_kernel[(rows,)](
            *(logits.contiguous(), draws, cell_of(marks), cell_of(allowed), tokens),
            *(vocab, marks.shape[1] - layout.BIASES, allowed.shape[1]),
            num_warps=16,
            num_stages=1,
            enable_fp_fusion=False,  # every pass must give a token the same score
        )
    return tokens


@triton.jit(do_not_specialize=["draws"])
def _sample_kernel(
    logits: tl.tensor,
    draws: tl.tensor,
    marks_cell: tl.tensor,
    allowed_cell: tl.tensor,
    output: tl.tensor,
    vocab: tl.tensor,
    marks_width: tl.tensor,
    allowed_width: tl.tensor,
) -> None:
    draw = draws + tl.program_id(0) * _WIDTH
    seat = tl.load(draw + _SEAT)
    token = tl.full([], _NO_TOKEN, tl.int32)
    if seat >= 0:
        marks = follow(marks_cell, tl.int32) + seat.to(tl.int64) * (marks_width + _BIASES)
        allowed = follow(allowed_cell, tl.uint8) + tl.load(draw + _ALLOWED).to(tl.int64) * allowed_width
        row = logits + tl.program_id(0).to(tl.int64) * vocab, vocab, draw, marks, marks_width, allowed, allowed_width
        if _real(draw + _TEMPERATURE) == 0:  # noqa: SIM108
            token = _greedy(row)
        else:
            token = _random(row, draw)
        if (tl.load(draw + _COUNTS) > 0) & (token >= 0) & (token < marks_width):
            tl.atomic_add(marks + token, 1)
    tl.store(output + tl.program_id(0), token)


@triton.jit
def _real(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _scores(row: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    """After biases, penalties and bans. NaN becomes infinity, which a maximum does not skip."""
    logits, vocab, draw, marks, marks_width, allowed, allowed_width = row
    scores = tl.load(logits + tokens, mask=tokens < vocab, other=-float("inf")).to(tl.float32)
    if tl.load(draw + _MARKED) > 0:
        marked = tl.load(marks + tokens, mask=tokens < marks_width, other=0)
        if tl.load(draw + _BIASED) > 0:
            scores += _real(marks + marks_width + (marked >> _BIAS_SHIFT))
        for back in range(tl.load(draw + _GUESSED)):
            marked += (tokens == tl.load(draw - back * _WIDTH + _GUESS)).to(tl.int32)
        repetition, answered = _real(draw + _REPETITION), marked & _ANSWERED
        penalised = tl.where(scores < 0, scores * repetition, scores / repetition)
        scores = tl.where((marked & (_ANSWERED | _IN_PROMPT)) > 0, penalised, scores)
        scores -= answered.to(tl.float32) * _real(draw + _FREQUENCY)
        scores -= tl.where(answered > 0, _real(draw + _PRESENCE), 0.0)
        scores = tl.where((marked & (tl.load(draw + _BANS) * _STOPS)) > 0, -float("inf"), scores)
    if tl.load(draw + _ALLOWED) >= 0:
        bits = tl.load(allowed + tokens // 8, mask=tokens // 8 < allowed_width, other=0).to(tl.int32)
        scores = tl.where(((bits >> (tokens % 8)) & 1) > 0, scores, -float("inf"))
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def _first_best(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The lowest of the `places` that have the highest value."""
    return tl.min(tl.where(values == tl.max(values), places, 0x7FFFFFFF))


@triton.jit
def _greedy(row: tl.tuple) -> tl.tensor:
    best, places = tl.full([_TILE], -float("inf"), tl.float32), tl.full([_TILE], 0, tl.int32)
    for start in range(0, row[1], _TILE):
        tokens = start + tl.arange(0, _TILE)
        scores = _scores(row, tokens)
        best, places = tl.maximum(best, scores), tl.where(scores > best, tokens, places)
    return tl.where(tl.abs(tl.max(best)) < float("inf"), _first_best(best, places), _NO_TOKEN)


@triton.jit
def _random(row: tl.tuple, draw: tl.tensor) -> tl.tensor:
    first = tl.full([_TILE], -float("inf"), tl.float32)
    second, third, fourth = first, first, first
    for start in range(0, row[1], _TILE):
        scores = _scores(row, start + tl.arange(0, _TILE))
        first, scores = tl.maximum(first, scores), tl.minimum(first, scores)
        second, scores = tl.maximum(second, scores), tl.minimum(second, scores)
        third, fourth = tl.maximum(third, scores), tl.maximum(fourth, tl.minimum(third, scores))
    best, temperature = tl.max(first), _real(draw + _TEMPERATURE)
    token = tl.full([], _NO_TOKEN, tl.int32)
    if tl.abs(best) < float("inf"):
        scale = best, 1 / temperature
        kept = _scaled(first, scale), _scaled(second, scale), _scaled(third, scale), _scaled(tl.max(fourth), scale)
        cutoff = _cutoff(row, draw, scale, kept)
        token = _choose(row, draw, scale, cutoff, _typical_band(row, draw, scale, cutoff))
    return token


@triton.jit
def _scaled(scores: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """The best becomes zero."""
    return (scores - scale[0]) * scale[1]


@triton.jit
def _weights(scaled: tl.tensor, cutoff: tl.tensor, BY_COUNT: tl.constexpr = False) -> tl.tensor:
    return tl.where(scaled >= cutoff, 1.0 if BY_COUNT else tl.exp(scaled), 0.0)


@triton.jit
def _cutoff(row: tl.tuple, draw: tl.tensor, scale: tl.tuple, kept: tl.tuple) -> tl.tensor:
    """The lowest scaled score that may be drawn."""
    top_k, top_p, by_min_p = tl.load(draw + _TOP_K), _real(draw + _TOP_P), _real(draw + _LOG_MIN_P)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (top_k > 0) & (top_k < row[1]):
        cutoff = _edge(row, scale, kept, cutoff, top_k.to(tl.float32), True)
    if top_p < 1:
        cutoff = tl.where(tl.load(draw + _MIN_P_FIRST) > 0, tl.maximum(cutoff, by_min_p), cutoff)
        total = tl.full([_TILE], 0, tl.float32)
        for start in range(0, row[1], _TILE):
            total += _weights(_scaled(_scores(row, start + tl.arange(0, _TILE)), scale), cutoff)
        cutoff = _edge(row, scale, kept, cutoff, tl.sum(total) * top_p, False)
    return tl.maximum(cutoff, by_min_p)


@triton.jit
def _edge(
    row: tl.tuple, scale: tl.tuple, kept: tl.tuple, cutoff: tl.tensor, goal: tl.tensor, BY_COUNT: tl.constexpr
) -> tl.tensor:
    """The lowest score, down to `cutoff`, such that all above it weigh less than `goal`.

    Magnitudes are in the order of their bits, so the edge's are settled from the top. The sums keep one order,
    which makes them grow with the bound, and only at a score: the result is one exactly.
    """
    first, second, third, best_lost = kept
    found = tl.full([], 0, tl.int32)
    for done in range(31):
        bound = found + (1 << (30 - done))
        least = -bound.to(tl.float32, bitcast=True)
        above = tl.where(first > least, _weights(first, cutoff, BY_COUNT), 0.0)
        above += tl.where(second > least, _weights(second, cutoff, BY_COUNT), 0.0)
        above += tl.where(third > least, _weights(third, cutoff, BY_COUNT), 0.0)
        found = tl.where(tl.sum(above) < goal, bound, found)
    edge = tl.maximum(-tl.minimum(found, _WEIGHTLESS).to(tl.float32, bitcast=True), cutoff)
    if best_lost > edge:
        edge = tl.maximum(-_radius(row, scale, cutoff, 0.0, goal, BY_COUNT), cutoff)
    return edge


@triton.jit
def _radius(
    row: tl.tuple, scale: tl.tuple, cutoff: tl.tensor, centre: tl.tensor, goal: tl.tensor, BY_COUNT: tl.constexpr
) -> tl.tensor:
    """The same search in the whole row, by a score's distance from `centre`. A pass settles two bits."""
    found = tl.full([], 0, tl.int32)
    for done in range(16):
        step = 1 << tl.maximum(29 - 2 * done, 0)
        near = tl.full([_TILE], 0, tl.float32)
        middle, far = near, near
        for start in range(0, row[1], _TILE):
            scaled = _scaled(_scores(row, start + tl.arange(0, _TILE)), scale)
            weights = _weights(scaled, cutoff, BY_COUNT)
            beyond = ((scaled - centre).to(tl.int32, bitcast=True) & 0x7FFFFFFF) - found
            near += tl.where(beyond < step, weights, 0.0)
            middle += tl.where(beyond < 2 * step, weights, 0.0)
            far += tl.where(beyond < 3 * step, weights, 0.0)
        short = (tl.sum(near) < goal).to(tl.int32) + (tl.sum(middle) < goal).to(tl.int32)
        found = tl.minimum(found + (short + (tl.sum(far) < goal).to(tl.int32)) * step, _WEIGHTLESS)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _typical_band(row: tl.tuple, draw: tl.tensor, scale: tl.tuple, cutoff: tl.tensor) -> tl.tuple:
    """The mean scaled score, and how far from it a drawn one may be."""
    centre, radius = tl.full([], 0, tl.float32), tl.full([], float("inf"), tl.float32)
    if _real(draw + _TYPICAL_P) > 0:
        totals = tl.full([_TILE], 0, tl.float32)
        moments = totals
        for start in range(0, row[1], _TILE):
            scaled = _scaled(_scores(row, start + tl.arange(0, _TILE)), scale)
            weights = _weights(scaled, cutoff)
            totals += weights
            moments += weights * tl.where(weights > 0, scaled, 0.0)
        total = tl.sum(totals)
        centre = tl.sum(moments) / total
        radius = _radius(row, scale, cutoff, centre, total * _real(draw + _TYPICAL_P), False)
    return centre, radius


@triton.jit
def _final_weights(row: tl.tuple, tokens: tl.tensor, scale: tl.tuple, cutoff: tl.tensor, band: tl.tuple) -> tl.tensor:
    scaled = _scaled(_scores(row, tokens), scale)
    return tl.where(tl.abs(scaled - band[0]) <= band[1], _weights(scaled, cutoff), 0.0)


@triton.jit
def _choose(row: tl.tuple, draw: tl.tensor, scale: tl.tuple, cutoff: tl.tensor, band: tl.tuple) -> tl.tensor:
    """Gumbel-max in two levels, as the reference does it."""
    stream = (tl.load(draw + _STREAM + 1).to(tl.int64) << 32) | tl.load(draw + _STREAM).to(tl.uint32).to(tl.int64)
    best, places = tl.full([_TILE // _GROUP], -1, tl.float32), tl.full([_TILE // _GROUP], 0, tl.int32)
    for start in range(0, row[1], _TILE):
        weights = _final_weights(row, start + tl.arange(0, _TILE), scale, cutoff, band)
        groups = start // _GROUP + tl.arange(0, _TILE // _GROUP)
        odds = tl.sum(tl.reshape(weights, [_TILE // _GROUP, _GROUP]), 1) / waits(stream, groups + _GROUP)
        best, places = tl.maximum(best, odds), tl.where(odds > best, groups, places)
    members = tl.arange(0, _GROUP)
    tokens = _first_best(best, places) * _GROUP + members
    return _first_best(_final_weights(row, tokens, scale, cutoff, band) / waits(stream, members), tokens)
