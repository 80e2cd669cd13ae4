"""The user's own choice of kernels."""

import importlib.util
import os

import torch

from pagedllm_kernels import reference
from pagedllm_kernels.contract import Kernels

VARIABLE = "PAGEDLLM_KERNELS"


def chosen_for(device: torch.device) -> Kernels | None:
    """`None` if the choice is left to us."""
    name = os.environ.get(VARIABLE, "")
    if name not in ("", "triton", "numba", "torch"):
        raise ValueError(f"{VARIABLE} must be triton, numba or torch, but is {name!r}. Unset it to get the fastest.")
    if name == "triton":
        return _triton(device)
    if name == "numba":
        return _numba(device)
    return reference if name else None


def _triton(device: torch.device) -> Kernels:
    if not importlib.util.find_spec("triton"):
        raise ValueError(f"{VARIABLE}=triton needs Triton, which is not installed.")
    import triton

    from pagedllm_kernels import gpu

    if triton.knobs.runtime.interpret and device.type == "cpu":
        from pagedllm_kernels.gpu import interpreter

        interpreter.hasten_real_models()
    elif device.type != "cuda":
        raise ValueError(
            f"{VARIABLE}=triton needs a GPU, but the model is on {device}. "
            "On a CPU, set TRITON_INTERPRET=1 too, to run the kernels slowly in Triton's interpreter."
        )
    return gpu


def _numba(device: torch.device) -> Kernels:
    if device.type != "cpu":
        raise ValueError(f"{VARIABLE}=numba needs the model on the CPU, but it is on {device}.")
    from pagedllm_kernels import cpu

    if not cpu.SUPPORTED:
        raise ValueError(f"{VARIABLE}=numba needs AVX2 or Arm, and a torch with GNU-compatible OpenMP.")
    return cpu
