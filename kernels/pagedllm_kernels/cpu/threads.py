"""Running a compiled kernel on torch's own OpenMP threads.

Numba's `parallel=True` would load a second OpenMP runtime, whose idle threads spin against torch's, and
would ignore `torch.set_num_threads`.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import I64

# A symbol is looked up in a library's dependencies too, so this finds the runtime that torch was built with.
_torch = ctypes.CDLL(torch._C.__file__)
SUPPORTED = hasattr(_torch, "GOMP_parallel")
if SUPPORTED:
    _torch.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _torch.GOMP_parallel.restype = None


def compile_kernel(body: Callable[[Any], None], dtype: torch.dtype) -> Any:
    """Compile `body(arguments)`, or load it from the disk cache. `arguments[0]` belongs to `claim`."""
    # The name keeps each dtype's cache file and symbols apart.
    body.__qualname__ = f"{body.__name__}_{str(dtype).removeprefix('torch.')}"
    return numba.cfunc(types.void(types.CPointer(types.int64)), cache=True, error_model="numpy")(body)


def launch(kernel: Any, threads: int, *arguments: int) -> None:
    """Run `kernel` on each of `threads` threads, without the GIL. The caller keeps its tensors alive."""
    block = array("q", (0, *arguments))
    _torch.GOMP_parallel(kernel.address, block.buffer_info()[0], threads, 0)


def float_bits(value: float) -> int:
    """`value` as an argument of `launch`; `as_float` reads it back."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    return types.float64(types.int64), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(types.float64)
    )


@intrinsic
def claim(_: Any, arguments: Any) -> Any:
    """The number of the next task that no thread has taken."""
    return types.int64(arguments), lambda _, builder, __, args: builder.atomic_rmw(
        "add", args[0], I64(1), "monotonic"
    )
