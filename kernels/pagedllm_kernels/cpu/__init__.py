"""The kernels for the CPU, in Numba. Arithmetic is fp32 whatever the tensors hold."""

from pagedllm_kernels.cpu import simd, threads
from pagedllm_kernels.cpu.attention import paged_attention
from pagedllm_kernels.cpu.cache import new_cache, write_kv
from pagedllm_kernels.cpu.matmul import linear

__all__ = ["SUPPORTED", "linear", "new_cache", "paged_attention", "write_kv"]

SUPPORTED = simd.SUPPORTED and threads.SUPPORTED
