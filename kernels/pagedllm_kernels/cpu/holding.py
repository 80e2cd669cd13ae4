"""Finding the user's weights at each step. Another thread may convert or replace one at any moment."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor


class Weights:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        with torch._C.DisableTorchFunctionSubclass():
            self._forms = _forms(tensors)
        self._last: tuple[list[object], list[int]] = ([], [])

    def hold(self) -> tuple[object, list[int]]:
        """What keeps their memory alive, and their addresses."""
        with torch._C.DisableTorchFunctionSubclass():
            storages = list(map(Tensor.untyped_storage, self.tensors))
            addresses = list(map(Tensor.data_ptr, self.tensors))
            # This is a quarter of the work of the look below, which would cost a small model 3% of a step.
            if (list(map(weakref.ref, storages)), addresses) == self._last:
                return storages, addresses
            aliases = [tensor.data for tensor in self.tensors]
        if _forms(aliases) != self._forms:
            raise RuntimeError("The model was converted or moved while requests were running.")
        addresses = [alias.data_ptr() for alias in aliases]
        self._last = [weakref.ref(alias.untyped_storage()) for alias in aliases], addresses
        return aliases, addresses


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.nbytes, tensor.dtype, tensor.is_cpu) for tensor in tensors]
