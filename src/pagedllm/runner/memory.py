"""How much memory the pool may take."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from pagedllm.devices import is_gpu
from pagedllm.errors import LimitError
from pagedllm.models import quantised
from pagedllm.models.paged_model import PagedModel
from pagedllm.options import Options
from pagedllm.runner.host_memory import available_bytes
from pagedllm.runner.pool import page_bytes, release_cached_memory

_MOST_SLOTS = 2**31 - 1
_SPARE_SHARE = 0.05  # of a card that others have crowded, for what CUDA's libraries take as they go


@dataclass
class Footprint:
    """What a model takes of each GPU beside its weights and its pages, in bytes."""

    model: PagedModel
    graphs: Counter[torch.device] = field(default_factory=Counter)
    step: Counter[torch.device] = field(default_factory=Counter)  # only while the largest runs


def growth(devices: Sequence[torch.device], work: Callable[[], None]) -> Counter[torch.device]:
    """How much more torch's allocator holds after `work`. It gives nothing back unasked, so that is the peak.

    Its own count of the peak would have to be reset, and the user may be reading that.
    """
    release_cached_memory()
    before = Counter({device: torch.cuda.memory_reserved(device) for device in devices})
    work()
    return Counter({device: torch.cuda.memory_reserved(device) for device in devices}) - before


def page_limit(footprints: Sequence[Footprint], options: Options, owned: bool) -> tuple[int, str]:
    """The most pages that the pool may have, and the option that would allow more.

    The footprints are the model's and any draft model's. If it is `owned`, the model was loaded for this engine.
    """
    model, *drafts = models = [footprint.model for footprint in footprints]
    limits = []
    for device in {layer.device for each in models for layer in each.placement.shelves}:
        setting = "kv_cache_memory_bytes"
        if options.kv_cache_memory_bytes is not None:
            budget = options.kv_cache_memory_bytes
        elif is_gpu(device):
            budget, setting = _gpu_budget(footprints, device, options, owned), "gpu_memory_utilization"
        else:
            # The other half holds activations, and the old copy of the shelf that is being doubled.
            room = available_bytes(models) - options.cpu_offload_kv_bytes * options.enable_prefix_caching
            setting = "kv_cache_memory_bytes, or lower cpu_offload_kv_bytes" if room <= 0 else setting
            budget = room // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # The draft model has one table, and so needs fewer pages.
        drafted = sum(page_bytes(draft, options.block_size, device) for draft in drafts)
        size = page_bytes(model, options.block_size, device) - (-drafted // len(model.paging.windows))
        if budget < size:
            raise LimitError(
                f"The KV pool may take {max(budget, 0):,} bytes, but one page of this model takes {size:,}. "
                f"Raise {setting}."
            )
        limits.append((min(budget // size, _MOST_SLOTS // options.block_size // max(model.placement.parts)), setting))
    return min(limits)


def _gpu_budget(footprints: Sequence[Footprint], device: torch.device, options: Options, owned: bool) -> int:
    release_cached_memory()
    free, total = torch.cuda.mem_get_info(device)
    share = options.gpu_memory_utilization
    if owned:
        taken = sum(_weight_bytes(each.model, device) + each.graphs[device] for each in footprints)
        allowed = int(min(share * total - taken, free - min(1 - share, _SPARE_SHARE) * total))
    else:
        allowed = int(free - (1 - share) * total)
    # On a crowded card the largest step would leave nothing, though a small job runs well.
    return max(allowed - sum(each.step[device] for each in footprints), allowed // 4)


def _weight_bytes(model: PagedModel, device: torch.device) -> int:
    tensors = quantised.plain_tensors([*model.shadow.parameters(), *model.shadow.buffers()])
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device == device)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
