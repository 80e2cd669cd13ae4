"""What a trial is, and the judge who hears it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
import triton
from torch import Tensor

from pagedllm_kernels.causes import cause_of

Result = TypeVar("Result")

# The kernels, as the user is told of them.
ATTENTION, UNSPLIT_ATTENTION, KV_WRITE = "attention", "unsplit attention", "KV write"
PRODUCT, GATED_PRODUCT, ROWWISE, RECURRENCE = "product", "gated product", "row-wise ops", "recurrence"
HEAD, EXPERTS, SAMPLER, CHECKSUM = "head", "experts", "sampler", "checksum"


class Judge:
    def __init__(self) -> None:
        self.faults: dict[str, str] = {}  # by kernel
        # A wrong result will be wrong again. The user may mend whatever raised an error.
        self.is_final = True

    def hold(
        self,
        name: str,
        kernel: Callable[[], Result],
        reference: Callable[[], Any],
        compare: Callable[[Any, Any], str],
    ) -> Result:
        """A right result, so that the trial can go on to other kernels. `compare` says what is wrong, if anything."""
        expected: Result = reference()
        if name not in self.faults:
            try:
                actual = kernel()
                if not (wrong := compare(actual, expected)):
                    return actual
                self.faults[name] = wrong
            except Exception as error:
                self.note_error(name, error)
        return expected

    def note_error(self, name: str, error: Exception) -> None:
        self.faults.setdefault(name, cause_of(error))
        self.is_final = False


@dataclass(frozen=True)
class Trial:
    """Its `repr` holds all that its verdict depends on, but for the card and the software."""

    device: torch.device
    KERNELS: ClassVar[tuple[str, ...]]

    @property
    def kernels(self) -> tuple[str, ...]:
        return self.KERNELS

    def run(self, judge: Judge) -> None:
        raise NotImplementedError


class Inputs:
    """Random tensors that are the same every time, and leave torch's global generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(mean, spread, generator=self._generator)

    def integers(self, *shape: int, low: int = 0, high: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self.device)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device).int()

    def int32(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def is_interpreted() -> bool:
    """The interpreter compiles no forms, and takes milliseconds a program. So there a trial is as small as can be."""
    return bool(triton.knobs.runtime.interpret)
