"""The least time that this machine's memory and arithmetic allow for a workload."""

from dataclasses import dataclass
from typing import Any

import torch

import pagedllm_kernels
from pagedllm.bench.shapes import dtype_for
from pagedllm.bench.timing import timed
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu


@dataclass(frozen=True)
class Hardware:
    bytes_per_second: float
    flops: float


def measure(device: torch.device) -> Hardware:
    """On a GPU, a copy and a half-precision product. On a CPU, a read and an fp32 product, as steps have."""
    gpu = is_gpu(device)
    data = torch.ones(2**28, dtype=torch.float32, device=device)
    move, moved = (data.clone, 2 * data.nbytes) if gpu else (data.sum, data.nbytes)
    size = 8192 if gpu else 2048
    square = torch.randn(size, size, dtype=dtype_for(device), device=device)
    products = [lambda: square @ square]
    if not gpu:  # on some CPUs, torch's product is far from the limit
        kernels = pagedllm_kernels.for_device(device)
        products.append(lambda: kernels.linear(square, pagedllm_kernels.Linear(square, None), True))
    return Hardware(
        moved / min(timed(move).seconds for _ in range(5)),
        2 * size**3 / min(timed(product).seconds for product in products * 5),
    )


def floor_seconds(model: Any, workload: Workload, hardware: Hardware) -> float:
    """Prompts at the full FLOP rate, then each decode step at whichever of the two limits it.

    Shared tokens are computed once and read once a step. Attention's own arithmetic is left out.
    """
    config = model.config.get_text_config(decoder=True)
    head = model.get_output_embeddings().weight
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    body = sum(p.numel() for p in model.parameters() if id(p) not in tables and p is not head)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    token_values = 2 * config.num_hidden_layers * kv_heads * head_dim

    own = [len(prompt) - workload.shared_tokens for prompt in workload.prompts]
    seconds = 2 * body * (workload.shared_tokens + sum(own)) / hardware.flops
    for step in range(1, max(workload.answer_lengths)):
        contexts = [n + step for n, length in zip(own, workload.answer_lengths, strict=True) if length > step]
        values = body + head.numel() + token_values * (workload.shared_tokens + sum(contexts))
        operations = 2 * (body + head.numel()) * len(contexts)
        seconds += max(values * head.element_size() / hardware.bytes_per_second, operations / hardware.flops)
    return float(seconds)
