"""Telling a GPU from other devices. Every branch for CUDA asks here, so that tests can take them all without one."""

import torch

_GPU = "cuda"


def is_gpu(device: torch.device) -> bool:
    return device.type == _GPU


def has_gpu() -> bool:
    return torch.cuda.is_available()


def default_device() -> torch.device:
    return torch.device(_GPU if has_gpu() else "cpu")


def take_device(rank: int) -> tuple[torch.device, str]:
    """The device of this process, which is one rank of several on its machine, and the backend that joins them."""
    if not has_gpu():
        return torch.device("cpu"), "gloo"
    torch.cuda.set_device(device := torch.device(_GPU, rank))
    return device, "nccl"


def emulates_bf16(device: torch.device) -> bool:
    """Cards before Ampere do, such as the T4."""
    return is_gpu(device) and not torch.cuda.is_bf16_supported(including_emulation=False)
