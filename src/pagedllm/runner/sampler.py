"""Choosing each request's next token, with its own settings, in one batch. Nothing here waits for the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm.runner.noise import gumbel_choice
from pagedllm.runner.transfer import to_device
from pagedllm.step import NO_TOKEN, Draw, Seating
from pagedllm_kernels import Kernels
from pagedllm_kernels.reference.nucleus import nucleus_edge

# The nucleus nearly always lies among this many tokens, which spares a sort of the vocabulary.
_CANDIDATES = 256
_LEAST_TEMPERATURE = 1e-30  # anything lower would round to zero in fp32

SETTINGS = np.dtype(
    [
        ("seed", np.int64),
        ("prompt_length", np.int32),
        ("logprobs", np.int32),  # negative for none
        ("top_k", np.int32),
        ("warp", np.float32, 4),  # temperature, the logarithm of min_p, whether that comes first, top_p
        ("penalties", np.float32, 3),  # repetition, frequency, presence
    ]
)


def settings_row(seating: Seating) -> tuple[Any, ...]:
    s = seating.sampling
    temperature = s.temperature and max(s.temperature, _LEAST_TEMPERATURE)
    return (
        (seating.seed + 2**63) % 2**64 - 2**63,
        seating.prompt_length,
        -1 if s.logprobs is None else min(s.logprobs, 2**31 - 1),
        min(s.top_k, 2**31 - 1),
        (temperature, math.log(s.min_p) if s.min_p else -math.inf, s.min_p_first, s.top_p),
        (s.repetition_penalty, s.frequency_penalty, s.presence_penalty),
    )


def sample(
    logits: Tensor, settings: np.ndarray, positions: np.ndarray, draws: Mapping[int, Draw], kernels: Kernels
) -> Tensor:
    """One token for each row of `logits`, `[rows, vocab]`, which is left as it was. Some rows have `draws`."""
    scores = _constrain(_ban(_penalise(logits, settings, draws), draws), draws)
    best, tokens = scores.max(-1)
    if len(rows := np.flatnonzero(settings["warp"][:, 0])):
        index = slice(None) if len(rows) == len(settings) else to_device(rows, logits.device)
        settings = settings[rows]
        warp = to_device(settings["warp"].T.copy(), logits.device)[:, :, None]
        scaled = (scores[index] - best[index, None].float()).div_(warp[0])
        weights = scaled.exp().masked_fill_(scaled < _cutoff(scaled, settings, warp, kernels), 0)
        tokens[index] = gumbel_choice(weights, settings["seed"], positions[rows] + 1 - settings["prompt_length"])
    return tokens.masked_fill_(~best.isfinite(), NO_TOKEN)


def _counts(rows: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """How often each of `rows` holds each token, `[rows, vocab]`."""
    vocab = like.shape[1]
    places = np.concatenate([np.asarray(tokens, np.int64) + row * vocab for row, tokens in enumerate(rows)])
    index = to_device(places, like.device)
    return like.new_zeros(len(rows) * vocab).index_add_(0, index, like.new_ones(len(places))).view(-1, vocab)


def _penalise(scores: Tensor, settings: np.ndarray, draws: Mapping[int, Draw]) -> Tensor:
    rows = [row for row, draw in draws.items() if draw.prompt is not None]
    if not rows:
        return scores
    scores, penalties = scores.float(), settings["penalties"][rows]
    index = to_device(np.array(rows), scores.device)
    repetition, frequency, presence = to_device(penalties.T.copy(), scores.device)[:, :, None]
    part = scores[index]
    answered = _counts([draws[row].answer or () for row in rows], part)
    seen = _counts([draws[row].prompt or () for row in rows], part).add_(answered) > 0
    part = torch.where(seen, torch.where(part < 0, part * repetition, part / repetition), part)
    if penalties[:, 1:].any():
        part -= answered * frequency
        part -= (answered > 0) * presence
    return scores.index_copy(0, index, part)


def _ban(scores: Tensor, draws: Mapping[int, Draw]) -> Tensor:
    vocab = scores.shape[1]
    places = [row * vocab + token for row, draw in draws.items() for token in draw.banned or () if 0 <= token < vocab]
    if not places:
        return scores
    return scores.flatten().index_fill(0, to_device(np.array(places), scores.device), -math.inf).view_as(scores)


def _constrain(scores: Tensor, draws: Mapping[int, Draw]) -> Tensor:
    masks = {row: draw.allowed for row, draw in draws.items() if draw.allowed is not None}
    if not masks:
        return scores
    vocab = scores.shape[1]
    index = to_device(np.array(list(masks)), scores.device)
    packed = np.stack([np.frombuffer(mask, np.uint8, -(-vocab // 8)) for mask in masks.values()])
    bits = to_device(packed, scores.device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    forbidden = (bits.flatten(1)[:, :vocab] & 1) == 0
    return scores.index_copy(0, index, scores[index].masked_fill_(forbidden, -math.inf))


def _cutoff(scaled: Tensor, settings: np.ndarray, warp: Tensor, kernels: Kernels) -> Tensor:
    """The lowest score that each row keeps, `[rows, 1]`. A row's best score is zero; ties are all kept."""
    vocab = scaled.shape[1]
    _, by_min_p, early, top_p = warp
    top_k = np.where((settings["top_k"] > 0) & (settings["top_k"] < vocab), settings["top_k"], 0).astype(np.int64)
    nucleus = (settings["warp"][:, 3] < 1).any()
    if not (nucleus or top_k.any()):
        return by_min_p

    best = scaled.topk(min(vocab, max(int(top_k.max()), _CANDIDATES if nucleus else 1))).values
    ranks = to_device(top_k, scaled.device)[:, None]
    cutoff = best.gather(1, (ranks - 1).clamp(min=0)).masked_fill_(ranks == 0, -math.inf)
    if nucleus:
        cutoff = torch.where(early.bool(), cutoff.maximum(by_min_p), cutoff)
        wanted = scaled.exp().masked_fill_(scaled < cutoff, 0).sum(-1, keepdim=True) * top_p
        edge = nucleus_edge(scaled, best, wanted.masked_fill_(top_p == 1, 0))
        cutoff = cutoff.maximum(edge.masked_fill_(top_p == 1, -math.inf))
    return cutoff.maximum(by_min_p)
