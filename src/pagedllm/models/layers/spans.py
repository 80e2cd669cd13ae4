"""Attention for tokens that also see later ones. The kernels are causal, so torch computes those rows again."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pagedllm.columns import Span
from pagedllm_kernels import AttentionBatch

_ROWS = 256  # at a time, which bounds the memory for their scores


class PlacedSpan(NamedTuple):
    span: Span
    request: int  # its place in the pass
    offset: int  # from a token's place in the request, to its row in the pass
    first: int  # the span's first token that the pass computes


class Weighing(NamedTuple):
    """As `Kernels.paged_attention` takes them."""

    scale: float
    window: int | None
    softcap: float | None
    more: Mapping[str, Tensor]


def attend_within(
    placed: PlacedSpan, query: Tensor, cache: tuple[Tensor, Tensor], batch: AttentionBatch, how: Weighing, out: Tensor
) -> None:
    """Replace the span's rows of `out`. It and `query` are `[tokens, heads, dim]`, and the cache has all the keys."""
    span, page_size = placed.span, cache[0].shape[2]
    if not (span.in_windowed_layers if how.window else span.in_full_layers):
        return
    seen = torch.arange(max(0, placed.first + 1 - how.window) if how.window else 0, span.end, device=query.device)
    pages = batch.page_table[batch.table_rows[placed.request, None].long(), seen // page_size].long()
    keys, values = (part[pages, :, seen % page_size].float() for part in cache)
    if query.shape[2] > keys.shape[2]:
        keys = torch.cat((keys, values), -1)  # the query is latent
    for start in range(placed.first, span.end, _ROWS):
        end = min(start + _ROWS, span.end)
        rows, back = (
            slice(placed.offset + start, placed.offset + end),
            torch.arange(start, end).to(seen)[:, None] - seen,
        )
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.einsum("qhgd,khd->hgqk", query[rows].float().unflatten(1, (keys.shape[1], -1)), keys)
            weights = _weights(scores.flatten(0, 1) * how.scale, back, how).view_as(scores)
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)


def _weights(scores: Tensor, back: Tensor, how: Weighing) -> Tensor:
    """From `[heads, queries, keys]`, and how far each key lies back from each query."""
    if how.softcap:
        scores = how.softcap * torch.tanh(scores / how.softcap)
    if "slopes" in how.more:
        scores = scores - how.more["slopes"][:, None, None] * back
    if how.window:
        scores = scores.masked_fill(back >= how.window, -torch.inf)
    if "sinks" not in how.more:
        return scores.softmax(-1)
    return torch.cat((scores, how.more["sinks"][:, None, None].expand(*scores.shape[:2], 1)), -1).softmax(-1)[..., :-1]
