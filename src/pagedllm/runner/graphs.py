"""Replaying small steps from CUDA graphs, so that their launches cost the host nothing."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from pagedllm.runner.batch import Packed, Shape
from pagedllm.runner.transfer import to_device

_MOST_TOKENS = 512
_LONGEST = 16

Replay = Callable[[], Tensor]


class Recorder(Protocol):
    def record(self, work: Replay) -> Replay:
        """A function that repeats the launches of `work`, on the same tensors."""


class CudaRecorder:
    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()  # shared, since an output is used before the next replay
        self._stream = torch.cuda.Stream()

    def record(self, work: Replay) -> Replay:
        graph, ours = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(ours)
        try:
            with torch.cuda.stream(self._stream):
                # Kernels compile and cuBLAS takes its workspace here. A step that runs twice writes the same twice.
                work()
                # In the default mode, another thread's use of the GPU would break the capture.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
        finally:
            ours.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def recorder_for(device: torch.device) -> Callable[[], Recorder] | None:
    return CudaRecorder if device.type == "cuda" else None


_callers = 0
_turn = threading.Lock()


@contextmanager
def no_recording() -> Iterator[None]:
    """For a caller whose own code samples on the GPU: torch's generator fails while any thread records."""
    global _callers
    with _turn:
        _callers += 1
    try:
        yield
    finally:
        with _turn:
            _callers -= 1


class Graphs:
    """One graph for each bucket of shapes, recorded when it is first needed. Without a recorder there are none."""

    def __init__(
        self,
        device: torch.device,
        forward: Callable[[Tensor, Shape], Tensor],
        new_recorder: Callable[[], Recorder] | None,
    ) -> None:
        self._new_recorder = new_recorder
        self._device = device
        self._forward = forward
        self._recorder: Recorder | None = None
        self._graphs: dict[Shape, tuple[Tensor, Replay]] = {}

    def run(self, packed: Packed) -> Tensor | None:
        """The step's logits, which the next step overwrites. `None` if it has to run eagerly."""
        if self._new_recorder is None or (shape := bucket(packed.shape)) is None:
            return None
        sent = to_device(packed.buffer(shape), self._device)
        if shape not in self._graphs and not self._record(shape, sent.clone()):
            return None
        buffer, replay = self._graphs[shape]
        buffer.copy_(sent)
        return replay()[: packed.shape.logit_rows]

    def drop(self) -> None:
        """A tensor whose address the graphs hold is about to be replaced."""
        if self._graphs and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._graphs.clear()
        self._recorder = None

    def _record(self, shape: Shape, buffer: Tensor) -> bool:
        with _turn:
            if _callers or self._new_recorder is None:
                return False
            self._recorder = self._recorder or self._new_recorder()
            try:
                self._graphs[shape] = buffer, self._recorder.record(lambda: self._forward(buffer, shape))
            except RuntimeError as error:
                self._new_recorder = None
                warnings.warn(
                    f"pagedllm could not record a CUDA graph of this model, and runs it eagerly: {error} "
                    "enforce_eager=True spares the attempt.",
                    stacklevel=1,
                )
        return shape in self._graphs


def bucket(shape: Shape) -> Shape | None:
    """The shape to pad a step to; `None` for one so large that its launches do not matter, or too uneven."""
    requests, longest = _round_up(shape.requests), 1 << (shape.longest - 1).bit_length()
    if (
        longest > _LONGEST
        or requests * longest > min(_MOST_TOKENS, max(64, 2 * shape.tokens))
        or shape.logit_rows > shape.tokens
    ):
        return None
    return Shape(requests * longest, requests, requests * longest, longest, shape.shares)


def _round_up(requests: int) -> int:
    """Up to 16 rows cost the same, being one tile; from there on, at most a third is padding."""
    power = 1 << (requests - 1).bit_length()
    return power * 3 // 4 if 16 < requests <= power * 3 // 4 else power
