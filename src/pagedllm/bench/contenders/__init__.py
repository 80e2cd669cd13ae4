"""The ways of running a workload: greedily, from cold caches, and each at its best."""

from pagedllm.bench.contenders.stock import padded_batch

__all__ = ["padded_batch"]
