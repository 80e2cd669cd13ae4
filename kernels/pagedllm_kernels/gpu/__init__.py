"""The kernels in Triton, for NVIDIA and AMD GPUs."""

from pagedllm_kernels.gpu.attention import paged_attention
from pagedllm_kernels.gpu.cache import write_kv
from pagedllm_kernels.gpu.checksum import checksums
from pagedllm_kernels.gpu.decoder import Decoder
from pagedllm_kernels.gpu.experts import expert_linear
from pagedllm_kernels.gpu.matmul import linear
from pagedllm_kernels.gpu.sampler import sample

# The reference's layout suits: contiguous, so one head's part of a page is one run of memory.
from pagedllm_kernels.reference.cache import new_cache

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

WAITING: frozenset[str] = frozenset()
