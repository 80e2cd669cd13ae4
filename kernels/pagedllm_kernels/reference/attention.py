"""Paged attention, one request at a time, in fp32."""

from contextlib import nullcontext

import torch
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    *,
    chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    _, kv_heads, page_size, value_dim = value_cache.shape
    output = query.new_full((*query.shape[:2], value_dim), torch.nan)
    starts = batch.query_starts.tolist()
    for request, length in enumerate(batch.context_lengths.tolist()):
        rows = slice(starts[request], starts[request + 1])
        if rows.start == rows.stop:
            continue
        own = torch.arange(length - (rows.stop - rows.start), length, device=query.device)
        firsts = own * 0 if window is None else own - own % window if chunked else (own - window + 1).clamp(min=0)
        positions = torch.arange(int(firsts[0]), length, device=query.device)
        pages = batch.page_table[batch.table_rows[request], positions // page_size].long()
        keys = key_cache[pages, :, positions % page_size].float()
        values = value_cache[pages, :, positions % page_size].float()
        if query.shape[2] > keys.shape[2]:
            keys = torch.cat((keys, values), -1)
        queries = query[rows].float().unflatten(1, (kv_heads, -1))

        scores = _product("qhgd,khd->hgqk", queries, keys) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        distance = own[:, None] - positions
        if slopes is not None:
            scores = scores - slopes.view(kv_heads, -1, 1, 1) * distance
        scores = scores.masked_fill((distance < 0) | (positions < firsts[:, None]), -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(own), 1)), -1)
        weights = scores.softmax(-1)[..., : len(positions)]
        output[rows] = _product("hgqk,khd->qhgd", weights, values).flatten(1, 2)
    return output


def _product(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """Autocast would round the scores, which may be in the thousands."""
    device = left.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        return torch.einsum(equation, left, right)
