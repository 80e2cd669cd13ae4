"""Recording CUDA graphs, and leaving torch usable if that fails."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

# They are used again, since cuBLAS may keep a workspace of up to 32 MB for each stream that it has seen.
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Recorder:
    """Graphs that share their memory, and never run at the same time.

    They have a stream to themselves, on which nothing runs outside a capture. So cuBLAS takes its workspace for that
    stream from the graphs' own memory. That matters because destroying any graph frees its stream's workspace.
    """

    def __init__(self, device: torch.device) -> None:
        spare = _spare_streams[device]
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = spare.pop() if spare else torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _give_back, self._graphs, self._stream, spare).atexit = False

    def record(self, work: Callable[[], None]) -> int:
        """The number of a graph that repeats the launches of `work`. That has run before, on this thread."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        ours = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(ours)
        try:
            with torch.cuda.stream(self._stream), _no_collection():
                self._capture(graph, work)
        finally:
            ours.wait_stream(self._stream)
        return len(self._graphs) - 1

    def replay(self, number: int) -> None:
        self._graphs[number].replay()

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], None]) -> None:
        try:
            # In the default mode, another thread's use of the GPU would break the capture.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            work()
        except BaseException:
            with suppress(RuntimeError):  # it would say only that there was an earlier error
                self._end(graph)
            raise
        self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 still takes itself to be capturing: empty_cache frees nothing, and any random draw on the
            # device raises. Only a capture that succeeds puts the generator right.
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory)
            blank, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=self._device)
            blank.capture_begin(capture_error_mode="thread_local")
            try:
                scratch.zero_()  # torch warns of an empty graph
            finally:
                blank.capture_end()
            raise


def _give_back(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream, spare: list[torch.cuda.Stream]) -> None:
    graphs.clear()
    spare.append(stream)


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
