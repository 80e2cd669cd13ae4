"""A program, run as Triton launches.

A Llama layer takes nine: the residual and a norm; query, key and value; RoPE with the KV write; attention, and its
merge if it has parts; output; the residual and a norm; gate and up; and down.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pagedllm_kernels.gpu.attention import paged_attention
from pagedllm_kernels.gpu.experts import expert_linear
from pagedllm_kernels.gpu.instructions import Pass, Rows, received
from pagedllm_kernels.gpu.lowering import lower
from pagedllm_kernels.gpu.matmul import gated, project
from pagedllm_kernels.gpu.recurrent import convolve, delta_rule
from pagedllm_kernels.program import Context, Program, tensors_of


class Decoder:
    """It holds the weight tensors, not their memory, which it looks up at each launch."""

    def __init__(
        self, program: Program, invariant: bool = False, replaced: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        """`replaced` has stand-ins for some of its operations, by name."""
        self._inputs, self._instructions, self._outputs = lower(program)
        self._invariant, self._replaced = invariant, dict(replaced or {})
        self._weights = tensors_of(program)
        self._forms = self._current_forms()
        # A long prompt's activations would not fit if they were all kept.
        last_uses = {register: each for each in self._instructions for register in (*each.writes, *each.reads)}
        self._freed: dict[int, list[int]] = {id(each): [] for each in self._instructions}
        for register, instruction in last_uses.items():
            if register not in self._outputs:
                self._freed[id(instruction)].append(register.number)
        for instruction in self._instructions:
            if isinstance(instruction, Rows) and self._weights:
                instruction.kernel.table_on(self._weights[0].device)

    def pays(self, hidden: Tensor) -> bool:
        return True

    def run(self, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        if self._current_forms() != self._forms:
            raise RuntimeError(
                "The model's weights were converted or moved while requests were running. "
                "Let them finish before calling to(), half() or the like."
            )
        now = Pass(self._operations(), context, inputs[0], self._invariant)
        held = {each.number: received(given, each) for each, given in zip(self._inputs, inputs, strict=True)}
        # The program's dtypes already follow the caller's autocast, which would change the library's products again.
        with torch.autocast(now.first.device.type, enabled=False) if now.autocast else contextlib.nullcontext():
            for instruction in self._instructions:
                results = instruction.run([held[register.number] for register in instruction.reads], now)
                for register, result in zip(instruction.writes, results, strict=True):
                    held[register.number] = result
                for number in self._freed[id(instruction)]:
                    del held[number]
        return [held[register.number] for register in self._outputs]

    def _operations(self) -> SimpleNamespace:
        ours = {
            "project": project,
            "gated": gated,
            "expert_linear": expert_linear,
            "paged_attention": paged_attention,
            "convolve": convolve,
            "delta_rule": delta_rule,
        }
        return SimpleNamespace(**ours | self._replaced)

    def _current_forms(self) -> list[tuple[torch.dtype, torch.device, torch.Size, bool]]:
        return [(weight.dtype, weight.device, weight.shape, weight.is_contiguous()) for weight in self._weights]
