"""The settings of an engine."""

from dataclasses import dataclass, fields, replace
from typing import Any

from pagedllm.checks import is_integer, is_number, require, require_integer
from pagedllm.errors import InvalidRequestError


@dataclass(frozen=True)
class Options:
    """What `enable` and `LLM` take as keywords. `None` leaves the choice to the engine."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    block_size: int = 16
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        require_integer("max_num_seqs", self.max_num_seqs, 1)
        require_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, optional=True)
        require_integer("max_model_len", self.max_model_len, 2, optional=True)
        require_integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, optional=True)
        share = self.gpu_memory_utilization
        require(is_number(share) and 0 < share <= 1, "gpu_memory_utilization", "above 0 and at most 1", share)
        size = self.block_size
        require(is_integer(size) and size in (16, 32, 64, 128, 256), "block_size", "16, 32, 64, 128 or 256", size)
        caching = self.enable_prefix_caching
        require(isinstance(caching, bool), "enable_prefix_caching", "True or False", caching)

    def updated(self, changes: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                raise InvalidRequestError(f"pagedllm has no option {name}. Its options are {', '.join(known)}.")
        return replace(self, **changes)
