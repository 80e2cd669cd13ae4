"""What a lowered program does at each step of the engine. Tensors pass between instructions in numbered registers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm_kernels.contract import Linear
from pagedllm_kernels.gpu.rowwise.form import Form
from pagedllm_kernels.gpu.rowwise.kernel import RowKernel
from pagedllm_kernels.program import Attend, Call, Context, Convolve, DeltaRule, ExpertProduct


class Register(NamedTuple):
    """It holds contiguous `[tokens, width]`; or if it is `split`, a result of `project` for inputs of this dtype."""

    number: int
    dtype: torch.dtype
    split: bool = False


class Pass:
    """One run of a program."""

    def __init__(self, operations: SimpleNamespace, context: Context, first: Tensor, invariant: bool) -> None:
        self.operations, self.context, self.first, self.invariant = operations, context, first, invariant
        self.plans: dict[int, dict[Any, Any]] = defaultdict(dict)  # of attention, for each batch
        kind = first.device.type
        self.autocast = (
            torch.autocast(kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        )


@dataclass(frozen=True)
class Instruction:
    reads: Sequence[Register]
    writes: Sequence[Register]

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class Rows(Instruction):
    form: Form
    kernel: RowKernel
    settings: Sequence[Tensor | float]
    dtypes: Sequence[torch.dtype]  # of what it writes
    attention: int  # the number of the `Attend` whose keys and values it writes, if it has heads

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        if not self.form.heads:
            return self.kernel.launch(now.first, given, self.settings, self.dtypes)
        pages = now.context.caches[self.attention], now.context.layouts[self.attention].slots
        return self.kernel.launch(now.first, given, self.settings, self.dtypes, *pages)


@dataclass(frozen=True)
class Joining(Rows):
    """It only adds up the splits of products, and so has nothing to do in a step that is too large to be split."""

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        if all(len(each) == 1 and each.dtype == dtype for each, dtype in zip(given, self.dtypes, strict=True)):
            return [each[0] for each in given]
        return super().run(given, now)


@dataclass(frozen=True)
class Projection(Instruction):
    parts: Sequence[Linear]

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        return now.operations.project(given[0], self.parts, now.invariant, adapters=now.context.adapters)


@dataclass(frozen=True)
class GatedProjection(Instruction):
    """Gate and up with their activation, which spares writing both out and reading them back."""

    parts: Sequence[Linear]
    activation: str

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        arguments = given[0], *self.parts, self.activation, now.invariant
        return [now.operations.gated(*arguments, adapters=now.context.adapters)]


@dataclass(frozen=True)
class ExpertProjection(Instruction):
    step: ExpertProduct

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        (x, choices), part = given, self.step.part
        return [
            now.operations.expert_linear(x.unflatten(1, (-1, part.shape[2])), choices, part, now.invariant).flatten(1)
        ]


@dataclass(frozen=True)
class Attention(Instruction):
    step: Attend
    number: int

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        step, batch = self.step, now.context.layouts[self.number].batch
        result = now.operations.paged_attention(
            given[0].unflatten(1, (step.heads, -1)),
            *now.context.caches[self.number],
            *(batch, step.scale, step.window, step.softcap, now.invariant),
            chunked=step.chunked,
            sinks=None if step.sinks is None else step.sinks.detach().float(),
            slopes=None if step.slopes is None else step.slopes.detach().float(),
            plans=now.plans[id(batch)],
        )
        return [result.flatten(1)]


@dataclass(frozen=True)
class Recurrence(Instruction):
    step: Convolve | DeltaRule

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        step = self.step
        state, batch = now.context.states(step.state), now.context.requests.batch
        if isinstance(step, Convolve):
            return [now.operations.convolve(*given, step.weight, step.bias, state, batch)]
        return [now.operations.delta_rule(*given, state, batch)]


@dataclass(frozen=True)
class TorchCall(Instruction):
    step: Call
    copied: Sequence[bool]  # for each input, whether others need it to stay as it is

    def run(self, given: list[Tensor], now: Pass) -> Sequence[Tensor]:
        function = self.step.function if now.autocast is None else now.autocast(self.step.function)
        results = function(*(each.clone() if copy else each for each, copy in zip(given, self.copied, strict=True)))
        return [received(result, register) for result, register in zip(results, self.writes, strict=True)]


def received(tensor: Tensor, register: Register) -> Tensor:
    """Someone else's tensor, as the register holds it. Triton would compile anew for one that is not aligned."""
    tensor = tensor.to(register.dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
