"""Moving small arrays between the host and the device, without waiting for the kernels that are queued."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedllm.devices import is_gpu


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor.to(device)


def to_host(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Start copies. The function waits for them, and so for all that was queued before, but for nothing later."""
    if not is_gpu(tensors[0].device):
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [
        torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
        for tensor in tensors
    ]
    done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Any]:
        done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
