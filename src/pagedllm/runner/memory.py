"""How much memory the pool may take."""

import os

import psutil
import torch

from pagedllm.errors import LimitError
from pagedllm.models.paged_model import PagedModel
from pagedllm.options import Options
from pagedllm.runner.pool import page_bytes
from pagedllm.step import MOST_SCORED_TOKENS

# Generous counts of what is alive at once: hidden-sized values a token, and fp32 copies of a row of logits.
_ACTIVATIONS = 32
_LOGIT_COPIES = 6
_MOST_SLOTS = 2**31 - 1


def default_step_tokens(device: torch.device) -> int:
    """Enough to keep the device busy; more would only stall the requests that are decoding."""
    return 8192 if device.type == "cuda" else 512


def page_limit(model: PagedModel, draft: PagedModel | None, options: Options, step_tokens: int) -> tuple[int, str]:
    """The most pages that the pool may have, and the option that would allow more."""
    models = [each for each in (model, draft) if each is not None]
    limits = []
    for device in {layer.device for each in models for layer in each.placement.columns}:
        setting = "kv_cache_memory_bytes"
        if options.kv_cache_memory_bytes is not None:
            budget = options.kv_cache_memory_bytes
        elif device.type == "cuda":
            budget, setting = _gpu_budget(model, device, options, step_tokens), "gpu_memory_utilization"
        else:
            budget = psutil.virtual_memory().available // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # The draft model has one table, and so needs fewer pages.
        drafts = 0 if draft is None else page_bytes(draft, options.block_size, device)
        size = page_bytes(model, options.block_size, device) - (-drafts // len(model.paging.windows))
        if budget < size:
            raise LimitError(
                f"The KV pool may take {max(budget, 0):,} bytes, but one page of this model takes {size:,}. "
                f"Raise {setting}."
            )
        limits.append((min(budget // size, _MOST_SLOTS // options.block_size // max(model.placement.parts)), setting))
    return min(limits)


def _gpu_budget(model: PagedModel, device: torch.device, options: Options, step_tokens: int) -> int:
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    allowed = int(free - (1 - options.gpu_memory_utilization) * total)
    activations = step_tokens * model.hidden_size * _ACTIVATIONS * model.layers[0].dtype.itemsize
    logits = (options.max_num_seqs + MOST_SCORED_TOKENS) * model.vocab_size * _LOGIT_COPIES * 4
    # On a crowded card the worst case would leave nothing, though a small job runs well.
    return max(allowed - activations - logits, allowed // 4)
