"""The attention function that a shadow's layers call.

The step reaches it through a context variable, because some models drop keyword arguments on the way down.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from pagedllm_kernels import AttentionBatch, Kernels, SharedPrefixes

NAME = "pagedllm"

LayerCache = tuple[Tensor, Tensor]  # keys and values


@dataclass(frozen=True, slots=True)
class PackedRow:
    """The tokens of one step, from all its requests, end to end."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    logit_rows: Tensor  # the places in the row whose logits are wanted
    slots: Tensor  # [tokens], where their keys and values go
    attention: AttentionBatch
    embeddings: Tensor | None = None  # [tokens, width], in place of the tokens
    padded: bool = False  # it may end in rows of no request, whose slots are negative


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One call of attention, as the probe saw it. A layer may make several, and their shapes may differ."""

    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None
    softcap: float | None
    device: torch.device

    def new_cache(self, kernels: Kernels, pages: int, page_size: int, device: torch.device | None = None) -> LayerCache:
        device = device or self.device
        return kernels.new_cache(pages, self.kv_heads, page_size, self.key_dim, self.value_dim, self.dtype, device)


class Step:
    """One forward pass. Attention calls take the caches in turn."""

    def __init__(
        self, row: PackedRow, kernels: Kernels, layers: Sequence[LayerSpec], caches: Sequence[LayerCache]
    ) -> None:
        self.row = row
        self._kernels = kernels
        self._layers = layers
        self._caches = caches
        self._taken = 0
        self._layouts = {row.slots.device: (row.slots, row.attention)}
        self._padding = row.slots < 0 if row.padded else None
        self.waiting: list[dict[str, Any]] = []  # the arguments of fused layers that have yet to run

    def take(self, count: int) -> Sequence[LayerCache]:
        self._taken += count
        return self._caches[self._taken - count : self._taken]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        """From three tensors of `[1, heads, tokens, dim]` to `[tokens, heads, dim]`."""
        layer, (cache,) = self._layers[self._taken], self.take(1)
        query, key, value = (tensor[0].transpose(0, 1).to(layer.dtype) for tensor in (query, key, value))
        scale = layer.key_dim**-0.5 if arguments.get("scaling") is None else float(arguments["scaling"])
        slots, batch = self.layout(layer.device)
        self._kernels.write_kv(key, value, *cache, slots)
        return self.cleared(self._kernels.paged_attention(query, *cache, batch, scale, layer.window, layer.softcap))

    def cleared(self, output: Tensor) -> Tensor:
        """The kernels leave junk in rows of padding, and a quantised layer may take one scale from all its rows."""
        if self._padding is not None:
            output.masked_fill_(self._padding.view(-1, *[1] * (output.ndim - 1)), 0)
        return output

    def layout(self, device: torch.device) -> tuple[Tensor, AttentionBatch]:
        """The row's slots and requests. A model may be spread over several devices, and each gets one copy."""
        if device not in self._layouts:
            batch = self.row.attention
            moved = AttentionBatch(
                batch.query_starts.to(device),
                batch.context_lengths.to(device),
                torch.arange(len(batch.table_rows), dtype=torch.int32, device=device),
                batch.page_table[batch.table_rows].to(device),
                batch.max_query_length,
                batch.shared and SharedPrefixes(*(part.to(device) for part in batch.shared)),
            )
            self._layouts[device] = self.row.slots.to(device), moved
        return self._layouts[device]


_step: ContextVar[Step] = ContextVar("pagedllm_step")
current_step = _step.get


@contextmanager
def running(step: Step) -> Iterator[None]:
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    arguments["attention_mask"] = attention_mask
    return current_step().attend(module, query, key, value, arguments)[None], None


def register() -> None:
    AttentionInterface.register(NAME, _attention)
