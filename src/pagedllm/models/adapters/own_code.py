"""A linear with adapters for each row, where the kernels do not run it: its own code, and then torch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagedllm.errors import EngineError
from pagedllm.models.layers import attention
from pagedllm.models.readers.common import Reading
from pagedllm_kernels import Adapter


@dataclass(frozen=True)
class Adapted:
    """The `forward` of such a module in a shadow."""

    base: Callable[..., Any]
    adapters: tuple[Adapter, ...]
    in_head: bool
    reading: Reading | None  # with the adapters, if the kernels could run it
    plain: bool  # the module had no hook, and no code but a library's

    def __call__(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        (x,) = *arguments, *named.values()
        result: Tensor = self.base(*arguments, **named)
        if (numbers := numbers_for(x, self.in_head)) is None:
            return result
        # Asking a GPU would make the host wait.
        used = set(numbers.tolist()) if numbers.is_cpu else {adapter.number for adapter in self.adapters}
        total, numbers = result, numbers.view(*x.shape[:-1], 1)
        for down, up, scale, bias, number, gains, _ in self.adapters:
            if number in used:
                adapted = total + scale * functional.linear(functional.linear(x.to(down.dtype), down), up, bias)
                if gains is not None:
                    kept = None if self.reading is None else self.reading.part.bias
                    adapted = adapted * gains if kept is None else (adapted - kept) * gains + kept
                # Not a product with zero, which would give other rows the NaN of an adapter that has diverged.
                total = torch.where(numbers == number, adapted, total)
        return total.to(result.dtype)


def numbers_for(x: Tensor, in_head: bool) -> Tensor | None:
    """Those of the rows of a linear's input, in the step that is running."""
    step = attention.current_step()
    if (numbers := step.adapters) is None:
        return None
    numbers = numbers[step.row.logit_rows] if in_head else numbers
    if len(numbers) != x.shape[:-1].numel():
        raise EngineError("A linear with adapters did not get a row for each token, as it had in its trial.")
    return numbers.to(x.device)
