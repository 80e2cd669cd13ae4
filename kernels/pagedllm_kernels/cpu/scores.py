"""A row's logits as the scores that a token is drawn from: in fp32, and with its biases, penalties and bans."""

from typing import Any

import numpy as np

from pagedllm_kernels.contract import DTYPES
from pagedllm_kernels.cpu.operands import read_any
from pagedllm_kernels.cpu.simd import ELEMENTS, FP32, LANES, advance, compiled, load, pointer, splat, store
from pagedllm_kernels.draws import ANSWERED, BIAS_SHIFT, DRAW_WIDTH, IN_PROMPT, PLACES, STOPS

_FP32, _FP16, _BF16 = (ELEMENTS[dtype] for dtype in DTYPES)
_BIASED, _BANS, _GUESSED, _GUESS = (PLACES[name] for name in ("biased", "bans", "guessed", "guess"))
_REPETITION, _FREQUENCY, _PRESENCE = (PLACES[name] for name in ("repetition", "frequency", "presence"))
_BANNED = np.float32(-np.inf)


@compiled
def widen(logits: int, dtype: int, scores: Any, vocab: int, padded: int) -> None:
    whole = vocab // LANES * LANES
    for token in range(0, whole, LANES):
        if dtype == 0:
            store(scores, token, load(pointer(logits, _FP32), token))
        elif dtype == 1:
            store(scores, token, load(pointer(logits, _FP16), token))
        else:
            store(scores, token, load(pointer(logits, _BF16), token))
    for token in range(whole, padded):
        scores[token] = read_any(logits, dtype, token) if token < vocab else _BANNED


@compiled
def penalise(logits: int, dtype: int, scores: Any, vocab: int, draw: Any, marks: Any, marked: int) -> None:
    """`marks` has so many `marked` tokens, and then its biases."""
    biases, known = pointer(advance(marks, marked), FP32), min(marked, vocab)
    for first in range(0, vocab, LANES):
        found = np.int32(first + LANES > known)
        for token in range(first, first + LANES * (1 - found)):
            found |= marks[token]
        if found:
            for token in range(first, min(first + LANES, vocab)):
                scores[token] = _penalised(scores[token], marks[token] if token < known else 0, draw, biases)
        elif draw[_BIASED]:
            store(scores, first, load(scores, first) + splat(biases[0]))
    # The seat's other rows are reading its marks, so a draft's tokens are not added there.
    for back in range(draw[_GUESSED]):
        token = draw[_GUESS - back * DRAW_WIDTH]
        mark = marks[token] if 0 <= token < known else 0
        for other in range(draw[_GUESSED]):
            mark += draw[_GUESS - other * DRAW_WIDTH] == token
        if 0 <= token < vocab:
            scores[token] = _penalised(read_any(logits, dtype, token), mark, draw, biases)


@compiled
def _penalised(score: Any, mark: int, draw: Any, biases: Any) -> Any:
    floats = pointer(draw, FP32)
    if draw[_BIASED]:
        score += biases[mark >> BIAS_SHIFT]
    if mark & (ANSWERED | IN_PROMPT):
        score = score * floats[_REPETITION] if score < 0 else score / floats[_REPETITION]
    if mark & ANSWERED:
        score = score - np.float32(mark & ANSWERED) * floats[_FREQUENCY] - floats[_PRESENCE]
    return _BANNED if draw[_BANS] and mark & STOPS else score


@compiled
def constrain(scores: Any, vocab: int, allowed: Any, size: int) -> None:
    """`allowed` has `size` bytes, and `scores` is padded to whole bytes."""
    for first in range(0, vocab, 8):
        bits = np.int64(allowed[first >> 3]) if first >> 3 < size else 0
        if bits != 0xFF:
            for place in range(8):
                scores[first + place] = scores[first + place] if bits >> place & 1 else _BANNED
