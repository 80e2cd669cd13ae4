"""Recording one CUDA graph, and leaving torch usable if that fails."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch
from torch import Tensor

Replay = Callable[[], Tensor]


class Recorder(Protocol):
    def record(self, work: Replay) -> Replay:
        """A function that repeats the launches of `work`, on the same tensors."""


class CudaRecorder:
    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()  # shared, since an output is used before the next replay
        self._stream = _side_stream(torch.cuda.current_device())

    def record(self, work: Replay) -> Replay:
        graph, ours = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(ours)
        try:
            with torch.cuda.stream(self._stream):
                # Kernels compile and cuBLAS takes its workspace here.
                work()
                with _no_collection():
                    output = self._capture(graph, work)
        finally:
            ours.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Replay) -> Tensor:
        # In the default mode, another thread's use of the GPU would break the capture.
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        try:
            output = work()
        except BaseException:
            with suppress(RuntimeError):  # it would say only that there was an earlier error
                self._end(graph)
            raise
        self._end(graph)
        return output

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 still takes itself to be capturing: empty_cache frees nothing, and any random draw on the
            # device raises. Only a capture that succeeds puts the generator right.
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory)
            blank, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=self._stream.device)
            blank.capture_begin(capture_error_mode="thread_local")
            try:
                scratch.zero_()  # torch warns of an empty graph
            finally:
                blank.capture_end()
            raise


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all recorders, since cuBLAS keeps a workspace of up to 32 MB for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy a deleted model's graphs, which a thread must not do while it captures."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
