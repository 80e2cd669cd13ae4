"""pagedllm's kernels: tensors in, tensors out. Private to pagedllm."""

import importlib.util

import torch

from pagedllm_kernels import override, reference
from pagedllm_kernels.contract import (
    DTYPES,
    FP8,
    MAX_HEAD_DIM,
    Adapter,
    AttentionBatch,
    Experts,
    Kernels,
    Layout,
    Linear,
    Quantisation,
    ScaleCodes,
    SharedPrefixes,
)

__all__ = [
    "DTYPES",
    "FP8",
    "MAX_HEAD_DIM",
    "Adapter",
    "AttentionBatch",
    "Experts",
    "Kernels",
    "Layout",
    "Linear",
    "Quantisation",
    "ScaleCodes",
    "SharedPrefixes",
    "for_device",
]


def for_device(device: torch.device) -> Kernels:
    """The fastest implementation for `device`. Triton and Numba are imported only where they are used."""
    if (chosen := override.chosen_for(device)) is not None:
        return chosen
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from pagedllm_kernels import gpu

        return gpu
    if device.type == "cpu":
        from pagedllm_kernels import cpu

        if cpu.SUPPORTED:
            return cpu
    return reference
