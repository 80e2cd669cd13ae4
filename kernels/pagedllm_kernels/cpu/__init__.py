"""The kernels for the CPU, in Numba. Sums are fp32 whatever the tensors hold."""

from pagedllm_kernels import reference
from pagedllm_kernels.cpu import threads, units
from pagedllm_kernels.cpu.attention import paged_attention
from pagedllm_kernels.cpu.cache import new_cache, write_kv
from pagedllm_kernels.cpu.checksum import checksums
from pagedllm_kernels.cpu.decoder import Decoder
from pagedllm_kernels.cpu.experts import expert_linear
from pagedllm_kernels.cpu.matmul import linear
from pagedllm_kernels.cpu.sampler import sample

__all__ = [
    "SUPPORTED",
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

SUPPORTED = units.SUPPORTED and threads.SUPPORTED
WAITING = reference.WAITING - {"sample"}  # they wait only for this same processor
