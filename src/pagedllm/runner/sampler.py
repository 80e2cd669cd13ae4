"""Choosing each request's next token, with its own settings, in one batch."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pagedllm.runner.noise import gumbel_choice
from pagedllm.runner.transfer import to_device
from pagedllm.step import NO_TOKEN, Draw, Sampling

# The nucleus nearly always lies among this many tokens, which spares a sort of the vocabulary.
_CANDIDATES = 256
_LEAST_TEMPERATURE = 1e-30  # anything lower would round to zero in fp32


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One token for each row of `logits`, `[rows, vocab]`, which is left as it was."""
    scores = _constrain(_ban(_penalise(logits.float(), draws), draws), draws)
    best, tokens = scores.max(-1)
    rows = [row for row, draw in enumerate(draws) if draw.sampling.temperature]
    if rows:
        index = to_device(np.array(rows), logits.device)
        settings = [draws[row].sampling for row in rows]
        temperatures = _column((max(s.temperature, _LEAST_TEMPERATURE) for s in settings), scores)
        scaled = (scores[index] - best[index, None]).div_(temperatures)
        weights = scaled.exp().masked_fill_(scaled < _cutoff(scaled, settings), 0)
        tokens[index] = gumbel_choice(weights, [(draws[row].seed, draws[row].number) for row in rows])
    return tokens.masked_fill_(~best.isfinite(), NO_TOKEN)


def _column(values: Iterable[float], like: Tensor) -> Tensor:
    return to_device(np.fromiter(values, np.float32), like.device)[:, None]


def _counts(rows: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """How often each of `rows` holds each token, `[rows, vocab]`."""
    vocab = like.shape[1]
    places = np.concatenate([np.asarray(tokens, np.int64) + row * vocab for row, tokens in enumerate(rows)])
    index = to_device(places, like.device)
    return like.new_zeros(len(rows) * vocab).index_add_(0, index, like.new_ones(len(places))).view(-1, vocab)


def _penalise(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows = [row for row, draw in enumerate(draws) if draw.prompt is not None]
    if not rows:
        return scores
    index = to_device(np.array(rows), scores.device)
    settings = [draws[row].sampling for row in rows]
    part = scores[index]
    answered = _counts([draws[row].answer or () for row in rows], part)
    seen = _counts([draws[row].prompt or () for row in rows], part).add_(answered) > 0
    penalty = _column((s.repetition_penalty for s in settings), part)
    part = torch.where(seen, torch.where(part < 0, part * penalty, part / penalty), part)
    if any(s.frequency_penalty or s.presence_penalty for s in settings):
        part -= answered * _column((s.frequency_penalty for s in settings), part)
        part -= (answered > 0) * _column((s.presence_penalty for s in settings), part)
    return scores.index_copy(0, index, part)


def _ban(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    vocab = scores.shape[1]
    places = [
        row * vocab + token for row, draw in enumerate(draws) for token in draw.banned or () if 0 <= token < vocab
    ]
    if not places:
        return scores
    return scores.flatten().index_fill(0, to_device(np.array(places), scores.device), -math.inf).view_as(scores)


def _constrain(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if not masks:
        return scores
    vocab = scores.shape[1]
    index = to_device(np.array(list(masks)), scores.device)
    packed = np.stack([np.frombuffer(mask, np.uint8, -(-vocab // 8)) for mask in masks.values()])
    bits = to_device(packed, scores.device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    forbidden = (bits.flatten(1)[:, :vocab] & 1) == 0
    return scores.index_copy(0, index, scores[index].masked_fill_(forbidden, -math.inf))


def _cutoff(scaled: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The lowest score that each row keeps, `[rows, 1]`. A row's best score is zero; ties are all kept."""
    vocab = scaled.shape[1]
    by_min_p = _column((math.log(s.min_p) if s.min_p else -math.inf for s in settings), scaled)
    top_k = [s.top_k if 0 < s.top_k < vocab else 0 for s in settings]
    nucleus = any(s.top_p < 1 for s in settings)
    if not (nucleus or any(top_k)):
        return by_min_p

    best = scaled.topk(min(vocab, max(*top_k, _CANDIDATES if nucleus else 1))).values
    ranks = to_device(np.array(top_k), scaled.device)[:, None]
    cutoff = best.gather(1, (ranks - 1).clamp(min=0)).masked_fill_(ranks == 0, -math.inf)
    if nucleus:
        early = _column((s.min_p_first for s in settings), scaled).bool()
        cutoff = torch.where(early, cutoff.maximum(by_min_p), cutoff)
        top_p = _column((s.top_p for s in settings), scaled)
        wanted = scaled.exp().masked_fill_(scaled < cutoff, 0).sum(-1, keepdim=True) * top_p
        cutoff = cutoff.maximum(
            _nucleus_edge(scaled, best, wanted.masked_fill_(top_p == 1, 0)).masked_fill_(top_p == 1, -math.inf)
        )
    return cutoff.maximum(by_min_p)


def _nucleus_edge(scaled: Tensor, best: Tensor, wanted: Tensor) -> Tensor:
    """The score at which the weights, summed from the best down, reach `wanted`. `best` is sorted."""
    short = best.exp().cumsum(-1) < wanted
    edge = best.gather(1, short.sum(-1, keepdim=True).clamp(max=best.shape[1] - 1))
    if best.shape[1] < scaled.shape[1] and len(rows := short[:, -1].nonzero()[:, 0]):
        wider = scaled[rows].topk(min(scaled.shape[1], 16 * best.shape[1])).values
        edge[rows] = _nucleus_edge(scaled[rows], wider, wanted[rows])
    return edge
