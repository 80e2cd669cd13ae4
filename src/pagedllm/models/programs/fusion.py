"""Deciding once which of a model's layers run as programs, and giving them to the kernels on any shadow of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pagedllm.models.layers import linears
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
            self._plan = Plan(unfused={"every layer": f"the trace failed: {cause_of(error)}"})
        self.mixing = self._plan.mixing
        if not plain.fusable:
            self._plan = Plan(unfused={"every layer": "a library's function has been patched"})
        self._units = [unit for chain in self._plan.chains for unit in chain]
        self.has_layers = any(tracing.is_layer(plain.shadow, unit.visit.name) for unit in self._units)
        self.is_complete = self.has_layers and not self._plan.unfused and not self._calls()

    def runs(self, shadow: nn.Module) -> list[LayerRun]:
        return [runs.bind(shadow, chain) for chain in self._plan.chains]

    def own_attentions(self) -> list[int]:
        """The calls of attention that are left in layers' own code, by their place among all."""
        return self._plan.own_attentions

    def has_all_sums(self, shadow: nn.Module) -> bool:
        """Whether the kernels can do all whose rounding could depend on the batch."""
        return self.is_complete and not self._sums_around(shadow)

    def report(self, shadow: nn.Module, fused: bool) -> Report:
        kinds: dict[int, list[runs.Unit]] = {}
        for unit in self._units if fused else ():
            kinds.setdefault(id(unit.lowered), []).append(unit)
        programs = [
            ([unit.visit.name for unit in units], list(map(describe, runs.bind(shadow, units[:1]).program.steps)))
            for units in kinds.values()
        ]
        return Report(programs, self._calls() if fused else {}, self._plan.unfused, self._sums_around(shadow))

    def _sums_around(self, shadow: Any) -> list[str]:
        """The modules outside the layers that torch must compute with a weight."""
        modules = {name: shadow.get_submodule(name) for name in self._plan.around}
        # A head with a weight of its own and modules inside it is not among them.
        modules["the head"] = shadow.get_output_embeddings()
        return [
            name
            for name, module in modules.items()
            if module is not None
            and module._parameters
            and not isinstance(module, nn.Embedding)
            and not linears.read(module)
        ]

    def _calls(self) -> dict[str, str]:
        steps = ((unit.visit.name, step) for unit in self._units for step in unit.lowered.steps)
        return {f"{name}.{step.name.partition(',')[0]}": step.name for name, step in steps if isinstance(step, Call)}
