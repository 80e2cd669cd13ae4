"""Deciding once which of a model's layers run as programs, and giving them to the kernels on any shadow of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pagedllm.models import linears
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.programs import runs, tracing
from pagedllm.models.programs.report import Report, describe
from pagedllm.models.programs.runs import LayerRun, Plan
from pagedllm_kernels.causes import cause_of
from pagedllm_kernels.program import Call


class Fusion:
    def __init__(self, plain: PagedModel, new_shadow: Callable[[], Any]) -> None:
        """`plain` has passed the probe. All ranks must call this together."""
        try:
            visits = tracing.trace(replace(plain, shadow=new_shadow()))
            self._plan = runs.plan(new_shadow(), visits, len(plain.layers))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._plan = Plan(unfused={"the layers": f"tracing them failed: {cause_of(error)}"})
        self.mixing = self._plan.mixing
        if not plain.fusable:
            self._plan = Plan(unfused={"the layers": "a library's function has been patched"})
        self._units = [unit for chain in self._plan.chains for unit in chain]
        self.has_layers = any(tracing.is_layer(plain.shadow, unit.visit.name) for unit in self._units)

    def runs(self, shadow: nn.Module) -> list[LayerRun]:
        return [runs.bind(shadow, chain) for chain in self._plan.chains]

    def own_attentions(self) -> list[int]:
        """The calls of attention that are left in layers' own code, by their place among all."""
        return self._plan.own_attentions

    def has_all_sums(self, shadow: Any) -> bool:
        """Whether torch is left with nothing whose rounding depends on the batch, once the kernels have the linears."""
        around = map(shadow.get_submodule, self._plan.around)
        harmless = all(isinstance(each, nn.Embedding) or not each._parameters or linears.read(each) for each in around)
        whole = self.has_layers and not self._plan.unfused and not self._calls()
        return whole and harmless and linears.read(shadow.get_output_embeddings()) is not None

    def report(self, shadow: nn.Module, fused: bool) -> Report:
        kinds: dict[int, list[runs.Unit]] = {}
        for unit in self._units if fused else ():
            kinds.setdefault(id(unit.lowered), []).append(unit)
        programs = [
            ([unit.visit.name for unit in units], list(map(describe, runs.bind(shadow, units[:1]).program.steps)))
            for units in kinds.values()
        ]
        return Report(programs, self._calls() if fused else {}, self._plan.unfused)

    def _calls(self) -> dict[str, str]:
        steps = ((unit.visit.name, step) for unit in self._units for step in unit.lowered.steps)
        return {f"{name}.{step.name.partition(',')[0]}": step.name for name, step in steps if isinstance(step, Call)}
