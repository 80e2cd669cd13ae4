"""Paged attention, one request at a time, in fp32."""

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
) -> Tensor:
    _, kv_heads, page_size, value_dim = value_cache.shape
    output = query.new_full((*query.shape[:2], value_dim), torch.nan)
    starts = batch.query_starts.tolist()
    for request, length in enumerate(batch.context_lengths.tolist()):
        rows = slice(starts[request], starts[request + 1])
        if rows.start == rows.stop:
            continue
        positions = torch.arange(length, device=query.device)
        pages = batch.page_table[batch.table_rows[request], positions // page_size].long()
        keys = key_cache[pages, :, positions % page_size].float()
        values = value_cache[pages, :, positions % page_size].float()
        queries = query[rows].float().unflatten(1, (kv_heads, -1))

        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        distance = positions[-len(queries) :, None] - positions
        hidden = (distance < 0) | (distance >= (window or length))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        output[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
    return output
