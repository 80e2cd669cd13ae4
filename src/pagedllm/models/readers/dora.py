"""DoRA's gains: each column's learned magnitude, over the norm of its adapted weights.

PEFT computes them in every pass, which costs more than the pass. We keep them, so they must be refreshed after an edit.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from pagedllm_kernels import Adapter, Linear
from pagedllm_kernels.program import tensors_of
from pagedllm_kernels.reference.linear import dense_weight

_SOURCES = "_pagedllm_sources"
# A program may outlive the shadow that it was traced on, so gains are found by the user's tensors, not by a module.
_live: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


class Sources(NamedTuple):
    magnitudes: Tensor
    base: Linear
    adapter: Adapter


def gains_from(sources: Sources) -> Tensor:
    """Up to date. All who ask with the same sources get the same tensor."""
    up = sources.adapter.up
    key = (*map(id, tensors_of(sources)), sources.adapter.scale, sources.base.shape, up.device)
    if (gains := _live.get(key)) is None:
        gains = torch.empty(len(up), dtype=torch.float32, device=up.device)
        vars(gains)[_SOURCES] = sources
    refresh([gains])
    return _live.setdefault(key, gains)


def gains_of(model: nn.Module) -> list[Tensor]:
    """All that are in use for `model`, or for any shadow of it."""
    found = [gains for reference in _live.valuerefs() if (gains := reference()) is not None]
    own = set(map(id, model.parameters())) if found else set()
    return [gains for gains in found if id(sources_of(gains).magnitudes) in own]


def sources_of(gains: Tensor) -> Sources:
    sources: Sources = vars(gains)[_SOURCES]
    return sources


def refresh(all_gains: Sequence[Tensor]) -> None:
    """In place, since programs and CUDA graphs hold the addresses."""
    for gains in all_gains:
        magnitudes, base, adapter = sources_of(gains)
        with torch.inference_mode(), torch.autocast(adapter.up.device.type, enabled=False):
            adapted = torch.addmm(dense_weight(base), adapter.up.float(), adapter.down.float(), alpha=adapter.scale)
            gains.copy_(magnitudes.to(adapted) / adapted.norm(dim=1))
            gains[0].item()  # a step may read them from another stream
