"""The recurrent steps, one token at a time. `program.py` defines them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pagedllm_kernels.contract import AttentionBatch


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: AttentionBatch) -> Tensor:
    out, taps = torch.zeros_like(x), weight.detach().float().flatten(1).T
    for seat, rows in _requests(batch):
        # Inputs are rounded as the state holds them, so it does not matter which of them came from there.
        inputs = torch.cat([state[seat].T, x[rows.start : rows.stop].to(state.dtype)])
        total = torch.zeros_like(taps[0]) if bias is None else bias.detach().float()
        for first, tap in enumerate(taps, state.shape[2] + 1 - len(taps)):
            total = total + inputs[first : first + len(rows)].float() * tap
        out[rows.start : rows.stop], state[seat] = total, inputs[len(rows) :].T
    return out


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor, batch: AttentionBatch
) -> Tensor:
    out, heads = torch.zeros_like(value), state.shape[1]
    query, key, decay, rate = (part.float().unflatten(1, (heads, -1, 1)) for part in (query, key, decay, rate))
    value = value.float().unflatten(1, (heads, 1, -1))
    for seat, rows in _requests(batch):
        for row in rows:
            held = state[seat].float() * decay[row]
            held += key[row] * (rate[row] * (value[row] - (key[row] * held).sum(1, keepdim=True)))
            out[row], state[seat] = (query[row] * held).sum(1).flatten(), held
    return out


def _requests(batch: AttentionBatch) -> Iterator[tuple[int, range]]:
    """The seat and the rows of each that has any."""
    starts = batch.query_starts.tolist()
    for seat, start, end in zip(batch.table_rows.tolist(), starts[:-1], starts[1:], strict=True):
        if start < end:
            yield seat, range(start, end)
