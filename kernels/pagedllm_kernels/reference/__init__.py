"""The kernels in plain PyTorch: the standard for the others, and what runs on any other device."""

from pagedllm_kernels.reference.attention import paged_attention
from pagedllm_kernels.reference.cache import new_cache, write_kv

__all__ = ["new_cache", "paged_attention", "write_kv"]
