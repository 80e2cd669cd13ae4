"""Running compiled kernels on torch's own OpenMP threads.

Numba's `parallel=True` would load a second OpenMP runtime, whose idle threads spin against torch's, and
would ignore `torch.set_num_threads`. A kernel is `body(arguments)`: every thread calls it with the same
block of int64 values, and takes tasks with `claim` until none is left.
"""

import ctypes
import functools
import os
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pagedllm_kernels.cpu.simd import I32, I64
from pagedllm_kernels.openmp import PAUSES, runtime

SUPPORTED = all(hasattr(runtime, name) for name in ("GOMP_parallel", "sched_yield"))
if SUPPORTED:
    runtime.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    runtime.GOMP_parallel.restype = None
if PAUSES and hasattr(os, "register_at_fork"):
    # A forked child would wait for ever for the forking thread's workers. Paused, they start again on demand.
    os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(1))


def compile_kernel(body: Callable[[Any], None], dtype: torch.dtype = torch.float32) -> Any:
    """Compile `body`, or load it from the disk cache if there is one."""
    # The name keeps each dtype's cache file and symbols apart. Numba itself sees edits only to the body's own file.
    sources = _checksum_of(body.__module__.rpartition(".")[2])
    body.__qualname__ = f"{body.__name__}_{str(dtype).removeprefix('torch.')}_{sources:x}"
    signature = types.void(types.CPointer(types.int64))
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(body)
    except (RuntimeError, OSError):
        # Numba found no folder that it can write to, or could not read or write a file there.
        return numba.cfunc(signature, error_model="numpy")(body)


@functools.cache
def _checksum_of(name: str) -> int:
    """Of one of this folder's files, and of all that it imports from here."""
    source = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
    imported = re.findall(r"^from pagedllm_kernels\.cpu\.(\w+) import", source, re.MULTILINE)
    return zlib.crc32(repr((source, [_checksum_of(each) for each in imported])).encode())


def run_on_threads(kernel: Any, arguments: int) -> None:
    """Returns when every thread has. The GIL is released meanwhile."""
    runtime.GOMP_parallel(kernel.address, arguments, torch.get_num_threads(), 0)


def address_of(function: str) -> int:
    """For `call_function`. Addresses differ between processes, so cached code cannot hold them."""
    return ctypes.cast(getattr(runtime, function), ctypes.c_void_p).value or 0


def float_bits(value: float) -> int:
    """`value` as a kernel's argument; `as_float` reads it back."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    return types.float64(types.int64), lambda _, builder, __, args: builder.bitcast(args[0], ir.DoubleType())


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """Add one to `counter[0]`, and return what it was: the next task that no thread has taken."""
    return types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw("add", args[0], I64(1), "acq_rel")


@intrinsic
def release(_: Any, counter: Any) -> Any:
    """Take one from `counter[0]`."""
    return types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw("sub", args[0], I64(1), "acq_rel")


@intrinsic
def observe(_: Any, counter: Any) -> Any:
    """`counter[0]`, and with it all that the threads which changed it had written."""
    return types.int64(counter), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def call_function(_: Any, address: Any) -> Any:
    """Call the C function `int f(void)`."""
    kind = ir.FunctionType(I32, []).as_pointer()
    return types.int32(types.int64), lambda _, builder, __, args: builder.call(builder.inttoptr(args[0], kind), [])


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [args[1].type]).as_pointer()), [args[1]])

    return types.void(types.int64, arguments), emit
