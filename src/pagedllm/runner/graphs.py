"""Replaying small steps from CUDA graphs, so that their launches cost the host nothing."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from pagedllm.runner.batch import Packed, Shape
from pagedllm.runner.capture import CudaRecorder, Recorder, Replay
from pagedllm.runner.capture_lock import recording
from pagedllm.runner.transfer import to_device

_MOST_TOKENS = 512
_LONGEST = 16


def recorder_for(device: torch.device) -> Callable[[], Recorder] | None:
    return CudaRecorder if device.type == "cuda" else None


class Graphs:
    """One graph for each bucket of shapes, recorded when it is first needed. Without a recorder there are none."""

    def __init__(
        self,
        device: torch.device,
        forward: Callable[[Tensor, Shape], Tensor],
        new_recorder: Callable[[], Recorder] | None,
        has_peers: bool = False,
    ) -> None:
        """Ranks with peers must pad and record alike, so they cannot give way to callers, whose timing differs."""
        self._gives_way = not has_peers
        self._new_recorder = new_recorder
        self._device = device
        self._forward = forward
        self._recorder: Recorder | None = None
        self._graphs: dict[Shape, tuple[Tensor, Replay]] = {}

    def run(self, packed: Packed) -> Tensor | None:
        """The step's logits, which the next step overwrites. `None` if it has to run eagerly."""
        if self._new_recorder is None or (shape := bucket(packed.shape)) is None:
            return None
        # Recording runs the step, which must not move a recurrent state on.
        if shape not in self._graphs and not self._record(shape, to_device(packed.idle().buffer(shape), self._device)):
            return None
        buffer, replay = self._graphs[shape]
        buffer.copy_(to_device(packed.buffer(shape), self._device))
        return replay()[: packed.shape.logit_rows]

    def drop(self) -> None:
        """A tensor whose address the graphs hold is about to be replaced."""
        try:
            if self._graphs and self._device.type == "cuda":
                # The engine's stream. Waiting for the whole device is an error while another engine records.
                torch.cuda.default_stream(self._device).synchronize()
        finally:
            self._graphs.clear()
            self._recorder = None

    def _record(self, shape: Shape, buffer: Tensor) -> bool:
        with recording() as in_the_way:
            if (in_the_way and self._gives_way) or self._new_recorder is None:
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
        or shape.runs
    ):
        return None
    tokens = requests * longest
    # Steps that fill their bucket share its graph with those that do not, unless no other could be in it.
    padded = tokens > 2 or shape.runs is not None
    return shape._replace(tokens=tokens, requests=requests, logit_rows=tokens, longest=longest, padded=padded)


def _round_up(requests: int) -> int:
    """Up to 16 rows cost the same, being one tile; from there on, at most a third is padding."""
    power = 1 << (requests - 1).bit_length()
    return power * 3 // 4 if 16 < requests <= power * 3 // 4 else power
