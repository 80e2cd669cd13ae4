"""torch's own OpenMP runtime, and the teams of workers that it keeps."""

import ctypes
import os
import sys

import torch

# A symbol is looked up in a library's dependencies too, so this finds the runtime that torch was built with.
runtime = ctypes.CDLL(torch._C.__file__)
PAUSES = hasattr(runtime, "omp_pause_resource_all")
# LLVM's and Intel's runtimes would pause every thread's team.
IS_GNU = PAUSES and sys.platform == "linux" and not hasattr(runtime, "__kmpc_fork_call")


def make_way() -> None:
    """End this thread's workers if they would slow another thread's. They start again on demand.

    GNU's runtime keeps a team for each thread that has used torch. Once the teams outnumber the cores, even idle ones,
    workers sleep between operations, and waking them takes longer than a small operation does.
    """
    if IS_GNU and 2 * torch.get_num_threads() - 1 > len(os.sched_getaffinity(0)):
        runtime.omp_pause_resource_all(1)
