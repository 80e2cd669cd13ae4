"""A shadow with all that the engine knows about it, and its forward pass over a packed row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from pagedllm.devices import is_gpu
from pagedllm.models import columns
from pagedllm.models.adapters.roster import FIXED, Roster
from pagedllm.models.layers.attention import LayerSpec, PackedRow, Past, Step, running
from pagedllm.models.layers.mixers import Mixer
from pagedllm.models.placement import Placement
from pagedllm.models.programs.report import Report
from pagedllm.paging import Paging
from pagedllm_kernels import Kernels
from pagedllm_kernels.selfcheck.needs import Choice


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What an engine needs to know of a model, which another process may hold."""

    device: torch.device  # that of its input
    autocast: torch.dtype | None
    vocab_size: int
    max_positions: int | None
    extrapolates: bool  # its positions are computed, not looked up in a table
    runs_user_code: bool  # it has hooks, patches or modules of the user's, whose state nobody can watch
    stages: int = 1
    counts_gaps: bool = False  # in stock, a masked column still moves a window, a state or an ALiBi bias on
    kernels_name: str = ""
    fused: bool = False
    choices: Sequence[Choice] = ()  # which kernel does each job, and why
    report: Report = field(default_factory=Report)  # what became of each layer
    paging: Paging = field(default_factory=Paging)

    def aliases(self) -> list[Tensor]:
        """Tensors that keep the weights' memory alive, if this process holds it."""
        return []


@dataclass(frozen=True, kw_only=True)
class PagedModel(ModelFacts):
    shadow: nn.Module
    kernels: Kernels
    layers: Sequence[LayerSpec]
    mixers: Sequence[Mixer] = ()
    placement: Placement = field(default_factory=lambda: Placement([], [], (), ()))
    roster: Roster = FIXED
    hidden_size: int
    keeps_logits: bool  # its forward takes logits_to_keep
    needs_trials: bool = False  # it runs the user's code, for which nobody has vouched
    fusable: bool = True  # no function has been patched that a kernel would skip
    has_head: bool = True  # an earlier stage of a pipeline gives no logits
    invariant: bool = False  # a request's logits have the same bits in any batch

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys([self.device, *(layer.device for layer in self.layers)]))

    def aliases(self) -> list[Tensor]:
        tensors = (*self.shadow.parameters(), *self.shadow.buffers()) if is_gpu(self.device) else ()
        return [tensor.data for tensor in tensors]

    def facts(self) -> ModelFacts:
        return ModelFacts(**{each.name: getattr(self, each.name) for each in fields(ModelFacts)})

    def forward(self, row: PackedRow, past: Past) -> Tensor:
        """Write the row's keys and values to `past`, and return the logits, `[logit rows, vocab]`."""
        return self.run(Step(row, self.kernels, self.layers, past))

    def run(self, step: Step) -> Tensor:
        row = step.row
        inputs, step.fuses = columns.model_arguments(row), columns.can_fuse(row.extras)
        if self.keeps_logits:
            inputs["logits_to_keep"] = row.logit_rows
        with running(step), self.precision():
            output = self.shadow(**inputs, use_cache=False)
        if row.extras is not None and row.extras.hidden:
            row.extras.hidden_states = output.hidden_states
        logits: Tensor = output.logits[0].to(self.device)
        return logits if self.keeps_logits else logits[row.logit_rows]

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None:
            return contextlib.nullcontext()
        # Autocast's cache would be a second copy of the weights.
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False)
