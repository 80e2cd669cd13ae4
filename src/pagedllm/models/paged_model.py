"""A shadow with all that the engine knows about it, and its forward pass over a packed row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.attention import Handler, handled_by
from pagedllm_kernels import AttentionBatch, Kernels


@dataclass(frozen=True, slots=True)
class PackedRow:
    """The tokens of one step, from all its requests, end to end."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    logit_rows: Tensor  # the places in the row whose logits are wanted
    slots: Tensor  # [tokens], where their keys and values go
    attention: AttentionBatch


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One call of attention, as the probe saw it. A layer may make several, and their shapes may differ."""

    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None
    softcap: float | None

    def new_cache(self, kernels: Kernels, pages: int, page_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        return kernels.new_cache(pages, self.kv_heads, page_size, self.key_dim, self.value_dim, self.dtype, device)


@dataclass(frozen=True)
class PagedModel:
    shadow: nn.Module
    kernels: Kernels
    device: torch.device
    autocast: torch.dtype | None
    layers: Sequence[LayerSpec]
    vocab_size: int
    hidden_size: int
    max_positions: int | None
    extrapolates: bool  # its positions are computed, not looked up in a table
    keeps_logits: bool  # its forward takes logits_to_keep
    runs_user_code: bool  # it has hooks or patched forwards, whose state nobody can watch

    def forward(self, row: PackedRow, caches: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Write the row's keys and values to `caches`, and return the logits, `[logit rows, vocab]`."""
        calls = iter(zip(self.layers, caches, strict=True))
        return self.run(
            row,
            lambda _, query, key, value, arguments: self.attend(row, *next(calls), query, key, value, arguments),
        )

    def run(self, row: PackedRow, handler: Handler) -> Tensor:
        keep = {"logits_to_keep": row.logit_rows} if self.keeps_logits else {}
        with handled_by(handler), self.precision():
            output = self.shadow(input_ids=row.tokens[None], position_ids=row.positions[None], use_cache=False, **keep)
        logits: Tensor = output.logits[0]
        return logits if self.keeps_logits else logits[row.logit_rows]

    def attend(
        self,
        row: PackedRow,
        layer: LayerSpec,
        cache: tuple[Tensor, Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        arguments: dict[str, Any],
    ) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1).to(layer.dtype) for tensor in (query, key, value))
        scale = arguments.get("scaling")
        self.kernels.write_kv(key, value, *cache, row.slots)
        return self.kernels.paged_attention(
            query,
            *cache,
            row.attention,
            layer.key_dim**-0.5 if scale is None else float(scale),
            layer.window,
            layer.softcap,
        )

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None:
            return contextlib.nullcontext()
        # Autocast's cache would be a second copy of the weights.
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False)
