"""Moving small arrays between the host and the device, without waiting for the kernels that are queued."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type == "cuda")


def to_host(values: Tensor) -> Callable[[], list[int]]:
    """Start a copy. The function waits for it, and so for all that was queued before it, but for nothing later."""
    if not values.is_cuda:
        return values.tolist
    copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
    done = torch.cuda.current_stream(values.device).record_event()

    def wait() -> list[int]:
        done.synchronize()
        return copy.tolist()

    return wait
