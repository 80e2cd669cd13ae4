"""A GPU for machines that have none. Tensors stay on the CPU, but pagedllm takes every branch that is for CUDA.

It stands in for torch's streams, events, graphs and memory, with their real signatures, and notes each misuse. It
cannot show timing, races on the device, or anything that the driver, cuBLAS or NCCL does.
"""

from stand_in.card import Card
from stand_in.install import installed

__all__ = ["Card", "installed"]
