"""DoRA's gains: each column's learned magnitude, over the norm of its adapted weights.

PEFT computes them in every pass, which costs more than the pass. We keep them, so they must be refreshed after an edit.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pagedllm_kernels import Adapter, Linear
from pagedllm_kernels.reference.linear import dense_weight


class Gains(NamedTuple):
    values: Tensor
    magnitudes: Tensor
    base: Linear
    adapter: Adapter

    def refresh(self) -> None:
        """In place, since programs and CUDA graphs hold the address."""
        with torch.inference_mode(), torch.autocast(self.values.device.type, enabled=False):
            down, up = self.adapter.down.float(), self.adapter.up.float()
            norms = torch.addmm(dense_weight(self.base), up, down, alpha=self.adapter.scale).norm(dim=1)
            self.values.copy_(self.magnitudes.to(norms) / norms)


# By a shadow's `DoraLinearLayer`. All who read it get the same tensor, so one refresh serves them all.
_KEPT: weakref.WeakKeyDictionary[nn.Module, Gains] = weakref.WeakKeyDictionary()


def gains(layer: nn.Module, base: Linear, adapter: Adapter) -> Tensor:
    if layer not in _KEPT:
        values = torch.empty(len(adapter.up), dtype=torch.float32, device=adapter.up.device)
        kept = Gains(values, layer.get_parameter("weight"), base, adapter)
        kept.refresh()
        _KEPT[layer] = kept
    return _KEPT[layer].values


def kept_for(shadow: nn.Module) -> list[Gains]:
    return [_KEPT[module] for module in shadow.modules() if module in _KEPT]
