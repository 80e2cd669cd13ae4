"""The settings of an engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pagedllm.checks import is_integer, is_number, require, require_integer
from pagedllm.errors import InvalidRequestError


@dataclass(frozen=True)
class Speculation:
    """The keys of `speculative_config`, with vLLM's names."""

    method: str | None = None
    model: Any = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8

    def __post_init__(self) -> None:
        method = "ngram" if self.model is None else "draft_model"
        require(self.method in (None, method), "method", '"ngram", or "draft_model" with a model', self.method)
        named = isinstance(self.model, str | os.PathLike | None) or hasattr(self.model, "generate")
        require(named, "The draft model", "a hub id, a folder or a loaded model", self.model)
        count = self.num_speculative_tokens
        require(
            count is None or (is_integer(count) and 1 <= count <= 15), "num_speculative_tokens", "from 1 to 15", count
        )
        require_integer("prompt_lookup_min", self.prompt_lookup_min, 1)
        require_integer("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min)


@dataclass(frozen=True)
class Options:
    """What `enable` and `LLM` take as keywords. `None` leaves the choice to the engine."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    cpu_offload_kv_bytes: int = 0
    block_size: int = 16
    enable_prefix_caching: bool = True
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    batch_invariant: bool | None = None
    per_token_hooks: bool = False
    speculative_config: Mapping[str, Any] | None = field(default_factory=lambda: {"method": "ngram"})
    enable_lora: bool | None = None
    max_loras: int | None = None
    max_lora_rank: int | None = None
    max_cpu_loras: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    def __post_init__(self) -> None:
        if is_integer(self.max_model_len) and self.max_model_len == -1:  # vLLM's word for as many as fit
            object.__setattr__(self, "max_model_len", None)
        require_integer("max_num_seqs", self.max_num_seqs, 1)
        require_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, optional=True)
        require_integer("max_model_len", self.max_model_len, 2, optional=True)
        require_integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, optional=True)
        require_integer("cpu_offload_kv_bytes", self.cpu_offload_kv_bytes, 0)
        require_integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        require_integer("pipeline_parallel_size", self.pipeline_parallel_size, 1)
        share = self.gpu_memory_utilization
        require(is_number(share) and 0 < share <= 1, "gpu_memory_utilization", "above 0 and at most 1", share)
        size = self.block_size
        require(is_integer(size) and size in (16, 32, 64, 128, 256), "block_size", "16, 32, 64, 128 or 256", size)
        require(
            self.kv_cache_dtype in ("auto", "fp8", "fp8_e4m3"), "kv_cache_dtype", '"auto" or "fp8"', self.kv_cache_dtype
        )
        for name in ("enable_prefix_caching", "enforce_eager", "per_token_hooks"):
            require(isinstance(getattr(self, name), bool), name, "True or False", getattr(self, name))
        for name in ("batch_invariant", "enable_lora"):
            require(isinstance(getattr(self, name), bool | None), name, "True, False or None", getattr(self, name))
        require_integer("max_loras", self.max_loras, 1, optional=True)
        require_integer("max_lora_rank", self.max_lora_rank, 1, optional=True)
        require_integer("max_cpu_loras", self.max_cpu_loras, self.max_loras or 1, optional=True)
        if self.enable_lora and self.ranks > 1:
            raise InvalidRequestError(
                "enable_lora cannot be combined with tensor_parallel_size or pipeline_parallel_size. Merge the "
                "adapter into the weights, and save that model."
            )
        if self.speculation is not None:
            object.__setattr__(
                self, "speculative_config", dict(self.speculative_config or {})
            )  # the caller's may change

    @property
    def for_shadow(self) -> tuple[object, ...]:
        """Those that decide how the model is attached."""
        slots = self.enable_lora, self.max_loras, self.max_lora_rank
        return self.per_token_hooks, self.batch_invariant, self.kv_cache_dtype, self.block_size, slots

    def lora_slots(self, on_gpu: bool) -> int:
        """On a CPU an empty one costs nothing. On a GPU each takes memory, and is among a launch's arguments."""
        return min(self.max_loras or 4, 16) if on_gpu else self.max_loras or 16

    def step_tokens(self, on_gpu: bool) -> int:
        """By default, enough to keep the device busy; more would only stall the requests that are decoding."""
        return self.max_num_batched_tokens or (8192 if on_gpu else 512)

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def speculation(self) -> Speculation | None:
        if (config := self.speculative_config) is None:
            return None
        require(isinstance(config, Mapping), "speculative_config", "a dict or None", config)
        known = [key.name for key in fields(Speculation) if "model" not in config or "lookup" not in key.name]
        for name in config.keys() - set(known):
            raise InvalidRequestError(f"speculative_config has no key {name} here. Its keys are {', '.join(known)}.")
        return Speculation(**config)

    def updated(self, changes: dict[str, Any]) -> "Options":
        known = [option.name for option in fields(self)]
        for name in changes:
            if name not in known:
                raise InvalidRequestError(f"pagedllm has no option {name}. Its options are {', '.join(known)}.")
        return replace(self, **changes)
