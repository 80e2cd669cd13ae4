"""Choosing each row's token, with its own settings, in one batch."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pagedllm_kernels.draws import (
    ANSWERED,
    BIAS_SHIFT,
    BIASES,
    DRAW,
    GAP,
    GROUP,
    IN_PROMPT,
    NO_TOKEN,
    STOPS,
    mix,
    shifted,
)

# The nucleus nearly always lies among this many tokens, which spares a sort of the vocabulary.
_CANDIDATES = 256


def sample(logits: Tensor, draws: Tensor, marks: Tensor, allowed: Tensor) -> Tensor:
    settings = draws.cpu().numpy().view(DRAW)[:, 0]
    tokens = torch.full((len(logits),), NO_TOKEN, dtype=torch.int32, device=logits.device)
    if len(rows := np.flatnonzero(settings["seat"] >= 0)):
        index = _index(rows, logits)
        tokens[index] = _draw(logits[index], settings[rows], marks, allowed).int()
    return tokens


def _draw(logits: Tensor, settings: np.ndarray, marks: Tensor, allowed: Tensor) -> Tensor:
    scores = _constrain(_penalise(logits, settings, marks), settings, allowed)
    best, tokens = scores.max(-1)
    if len(rows := np.flatnonzero(settings["temperature"])):
        index, warm = _index(rows, scores), settings[rows]
        scaled = (scores[index] - best[index, None].float()).div_(_column(warm["temperature"], scores))
        weights = scaled.exp().masked_fill_(scaled < _cutoff(scaled, warm), 0)
        tokens[index] = _gumbel_choice(_keep_typical(weights, scaled, warm["typical_p"]), warm["stream"])
    tokens.masked_fill_(~best.isfinite(), NO_TOKEN)
    if len(rows := np.flatnonzero(settings["counts"])):
        drawn = tokens[_index(rows, scores), None]
        known = (drawn >= 0) & (drawn < marks.shape[1] - BIASES)
        marks[_column(settings["seat"][rows], scores), drawn * known] += known
    return tokens


def _index(rows: np.ndarray, like: Tensor) -> slice | Tensor:
    return slice(None) if len(rows) == len(like) else torch.from_numpy(rows).to(like.device)


def _column(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64)).to(like.device)[
        :, None
    ]


def _fitted(table: Tensor, vocab: int) -> Tensor:
    return table if table.shape[1] == vocab else functional.pad(table, (0, vocab - table.shape[1]))


def _penalise(scores: Tensor, settings: np.ndarray, marks: Tensor) -> Tensor:
    if not len(rows := np.flatnonzero(settings["marked"])):
        return scores
    index, own = _index(rows, scores), settings[rows]
    scores = scores.to(torch.float32, copy=True)
    part, marks = scores[index], marks[_column(own["seat"], scores)[:, 0]]
    marks, biases = _fitted(marks[:, :-BIASES], scores.shape[1]), marks[:, -BIASES:].view(torch.float32)
    if own["biased"].any():
        biases.masked_fill_(_column(own["biased"], scores) == 0, 0)
        part += biases.gather(1, (marks >> BIAS_SHIFT).long())
    for place in np.flatnonzero(own["guessed"]):
        for guess in own["guess"][place + 1 - own["guessed"][place] : place + 1]:
            marks[place, guess] += 1
    if (own["repetition"] != 1).any():
        repetition = _column(own["repetition"], scores)
        seen = marks & (ANSWERED | IN_PROMPT) > 0
        part = torch.where(seen, torch.where(part < 0, part * repetition, part / repetition), part)
    if own["frequency"].any() or own["presence"].any():
        answered = marks & ANSWERED
        part -= answered * _column(own["frequency"], scores)
        part -= (answered > 0) * _column(own["presence"], scores)
    if own["bans"].any():
        part.masked_fill_((marks & STOPS > 0) & _column(own["bans"], scores).bool(), -math.inf)
    scores[index] = part
    return scores


def _constrain(scores: Tensor, settings: np.ndarray, allowed: Tensor) -> Tensor:
    if not len(rows := np.flatnonzero(settings["allowed"] >= 0)):
        return scores
    index, packed = torch.from_numpy(rows).to(scores.device), allowed[_column(settings["allowed"][rows], scores)[:, 0]]
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    forbidden = _fitted(bits.flatten(1) & 1, scores.shape[1]) == 0
    return scores.index_copy(0, index, scores[index].masked_fill_(forbidden, -math.inf))


def _cutoff(scaled: Tensor, settings: np.ndarray) -> Tensor:
    """The lowest score that each row keeps, `[rows, 1]`. A row's best score is zero; ties are all kept."""
    vocab, by_min_p = scaled.shape[1], _column(settings["log_min_p"], scaled)
    top_k = np.where(settings["top_k"] < vocab, settings["top_k"], 0)
    nucleus = (settings["top_p"] < 1).any()
    if not (nucleus or top_k.any()):
        return by_min_p

    best = scaled.topk(min(vocab, max(int(top_k.max()), _CANDIDATES if nucleus else 1))).values
    ranks = _column(top_k, scaled)
    cutoff = best.gather(1, (ranks - 1).clamp(min=0)).masked_fill_(ranks == 0, -math.inf)
    if nucleus:
        top_p = _column(settings["top_p"], scaled)
        cutoff = torch.where(_column(settings["min_p_first"], scaled).bool(), cutoff.maximum(by_min_p), cutoff)
        wanted = scaled.exp().masked_fill_(scaled < cutoff, 0).sum(-1, keepdim=True) * top_p
        edge = _nucleus_edge(scaled, best, wanted.masked_fill_(top_p == 1, 0))
        cutoff = cutoff.maximum(edge.masked_fill_(top_p == 1, -math.inf))
    return cutoff.maximum(by_min_p)


def _nucleus_edge(scores: Tensor, best: Tensor, wanted: Tensor) -> Tensor:
    """Where `exp(scores)`, summed from the best down, reaches `wanted`. `best` holds each row's highest, sorted."""
    short = best.exp().cumsum(-1) < wanted
    edge = best.gather(1, short.sum(-1, keepdim=True).clamp(max=best.shape[1] - 1))
    if best.shape[1] < scores.shape[1] and len(rows := short[:, -1].nonzero()[:, 0]):
        wider = scores[rows].topk(min(scores.shape[1], 16 * best.shape[1])).values
        edge[rows] = _nucleus_edge(scores[rows], wider, wanted[rows])
    return edge


def _keep_typical(weights: Tensor, scaled: Tensor, typical_p: np.ndarray) -> Tensor:
    """A token's surprise is as far from the entropy as its score is from the mean score. The nearest are kept."""
    if not len(rows := np.flatnonzero(typical_p)):
        return weights
    index = _index(rows, weights)
    own, scaled = weights[index], scaled[index]
    total = own.sum(-1, keepdim=True)
    distances = (scaled - (own * scaled).nansum(-1, keepdim=True) / total).abs_()
    nearest, order = distances.sort()
    sums = own.gather(1, order).cumsum(-1)
    short = (sums < sums[:, -1:] * _column(typical_p[rows], own)).sum(-1, keepdim=True)
    weights[index] = own.masked_fill(distances > nearest.gather(1, short.clamp_(max=own.shape[1] - 1)), 0)
    return weights


def _gumbel_choice(weights: Tensor, streams: np.ndarray) -> Tensor:
    """A column for each row of `weights`, `[rows, vocab]`, in proportion.

    With Gumbel noise, a rounding error in the weights rarely changes the choice; with a cumulative sum it
    often would. Choosing a group, then a token in it, needs far less noise than one value a token.
    """
    rows, vocab = weights.shape
    groups = functional.pad(weights, (0, -vocab % GROUP)).view(rows, -1, GROUP)
    # On the host, since a device may lack float64.
    bits = mix(streams[:, None] + np.arange(1, GROUP + groups.shape[1] + 1) * GAP)
    waits = torch.from_numpy(-np.log((shifted(bits, 12) + 0.5) / 2**52)).float().to(weights.device)
    group = (groups.sum(-1) / waits[:, GROUP:]).argmax(-1)
    members = groups[torch.arange(rows, device=weights.device), group]
    return group * GROUP + (members / waits[:, :GROUP]).argmax(-1)
