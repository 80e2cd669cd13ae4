"""A shadow with all that the engine knows about it, and its forward pass over a packed row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.models.attention import LayerCache, LayerSpec, PackedRow, Step, running
from pagedllm_kernels import Kernels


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
    fused: bool = False
    invariant: bool = False  # a request's logits have the same bits in any batch

    def forward(self, row: PackedRow, caches: Sequence[LayerCache]) -> Tensor:
        """Write the row's keys and values to `caches`, and return the logits, `[logit rows, vocab]`."""
        return self.run(Step(row, self.kernels, self.layers, caches))

    def run(self, step: Step) -> Tensor:
        row = step.row
        inputs = {"input_ids": row.tokens[None]} if row.embeddings is None else {"inputs_embeds": row.embeddings[None]}
        if self.keeps_logits:
            inputs["logits_to_keep"] = row.logit_rows
        with running(step), self.precision():
            output = self.shadow(**inputs, position_ids=row.positions[None], use_cache=False)
        logits: Tensor = output.logits[0]
        return logits if self.keeps_logits else logits[row.logit_rows]

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None:
            return contextlib.nullcontext()
        # Autocast's cache would be a second copy of the weights.
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False)
