"""A digest of every byte of a model's tensors. An edit through `.data` leaves no other trace."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.models import quantised
from pagedllm.models.watching import peft_hooks
from pagedllm_kernels import Kernels, reference


class Weights:
    def __init__(
        self, tensors: Sequence[Tensor], kernels: Kernels, device: torch.device, unversioned: Collection[int] = ()
    ) -> None:
        """`kernels` are for `device`. The `tensors` are the user's own objects, whose memory may be replaced.

        `unversioned` has the ids of those whose versions rise without an edit.
        """
        self._versioned = [tensor for tensor in tensors if id(tensor) not in unversioned]
        self._tensors, self._kernels, self._device = tensors, kernels, device

    @property
    def readable(self) -> bool:
        return all(map(quantised.is_readable, self._tensors))

    def digest(self) -> object:
        """It also differs after many an edit that was undone."""
        return versions(self._versioned), self.checksums()

    def checksums(self) -> list[int]:
        """The same in any process. It takes as long as reading the tensors once, on their own devices."""
        by_device = defaultdict(list)
        for tensor in quantised.plain_tensors(self._tensors):
            by_device[tensor.device].append(_bytes_of(tensor))
        sums = []
        for device, parts in by_device.items():
            fast = device == self._device or (is_gpu(device) and is_gpu(self._device))
            kernels: Any = self._kernels if fast else reference
            sums.append(kernels.checksums(parts))
        return [value for found in sums for value in found.tolist()]


def reassigned(model: Any) -> set[int]:
    """The ids of the parameters that each forward pass sets to themselves."""
    return {id(module.get_param()) for module in peft_hooks.swappers(model)}


def versions(tensors: Sequence[Tensor]) -> list[int | None]:
    return [None if tensor.is_inference() else tensor._version for tensor in tensors]


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last, so that one which is not contiguous need not be copied."""
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).view(torch.uint8)
