"""Telling a GPU from other devices. Every branch for CUDA asks here, so that tests can take them all without one."""

import torch

_GPU = "cuda"


def is_gpu(device: torch.device) -> bool:
    return device.type == _GPU
