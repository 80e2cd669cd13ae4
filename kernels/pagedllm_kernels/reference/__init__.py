"""The kernels in plain PyTorch: the standard for the others, and what runs on any other device."""

from pagedllm_kernels.reference.attention import paged_attention
from pagedllm_kernels.reference.cache import new_cache, write_kv
from pagedllm_kernels.reference.checksum import checksums
from pagedllm_kernels.reference.decoder import Decoder
from pagedllm_kernels.reference.experts import expert_linear
from pagedllm_kernels.reference.linear import linear
from pagedllm_kernels.reference.sampler import sample

__all__ = [
    "WAITING",
    "Decoder",
    "checksums",
    "expert_linear",
    "linear",
    "new_cache",
    "paged_attention",
    "sample",
    "write_kv",
]

WAITING = frozenset({"Decoder", "expert_linear", "paged_attention", "sample", "write_kv"})
