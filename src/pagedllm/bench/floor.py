"""The least time that this machine's memory and arithmetic allow for a workload."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pagedllm_kernels
from pagedllm.bench import cpu
from pagedllm.bench.timing import timed
from pagedllm.bench.workloads import Workload
from pagedllm.devices import is_gpu


@dataclass(frozen=True)
class Hardware:
    bytes_per_second: float
    flops: float


def measure(device: torch.device, dtype: torch.dtype) -> Hardware:
    """On a GPU, a copy and a product. On a CPU, a read and the fastest product that could serve `dtype`."""
    gpu = is_gpu(device)
    data = torch.ones(2**28, dtype=torch.float32, device=device)
    move, moved = (data.clone, 2 * data.nbytes) if gpu else (data.sum, data.nbytes)
    size = 8192 if gpu else 2048
    square = torch.randn(size, size, dtype=dtype, device=device)
    products = [partial(torch.mm, square, square)]
    if not gpu:  # on some CPUs, torch's product is far from the limit
        kernels, wide = pagedllm_kernels.for_device(device), square.float()
        products = [partial(kernels.linear, each, pagedllm_kernels.Linear(each, None), True) for each in (square, wide)]
        # Without a matrix unit, torch takes many seconds over a product in half precision.
        theirs = square if dtype == torch.bfloat16 and cpu.has_amx() else wide
        products.append(partial(torch.mm, theirs, theirs))
    return Hardware(
        moved / min(timed(move).seconds for _ in range(5)),
        2 * size**3 / min(timed(product).seconds for product in products * 5),
    )


def token_values(model: Any) -> int:
    """How many numbers the KV cache holds for a token."""
    config = model.config.get_text_config(decoder=True)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return int(2 * config.num_hidden_layers * kv_heads * head_dim)


def floor_seconds(model: Any, workload: Workload, hardware: Hardware) -> float:
    """Prompts at the full FLOP rate, then each decode step at whichever of the two limits it.

    Shared tokens are computed once and read once a step. Attention's own arithmetic is left out.
    """
    head = model.get_output_embeddings().weight
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    body = sum(p.numel() for p in model.parameters() if id(p) not in tables and p is not head)
    per_token = token_values(model)

    own = [len(prompt) - workload.shared_tokens for prompt in workload.prompts]
    seconds = 2 * body * (workload.shared_tokens + sum(own)) / hardware.flops
    for step in range(1, max(workload.answer_lengths)):
        contexts = [n + step for n, length in zip(own, workload.answer_lengths, strict=True) if length > step]
        values = body + head.numel() + per_token * (workload.shared_tokens + sum(contexts))
        operations = 2 * (body + head.numel()) * len(contexts)
        seconds += max(values * head.element_size() / hardware.bytes_per_second, operations / hardware.flops)
    return float(seconds)
