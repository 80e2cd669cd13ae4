"""Replaying small steps from CUDA graphs, so that their launches cost the host nothing."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedllm.runner.batch import Packed, Shape, idle_buffer
from pagedllm.runner.buckets import Buckets
from pagedllm.runner.capture import Recorder
from pagedllm.runner.capture_lock import recording
from pagedllm.runner.pool import is_out_of_memory
from pagedllm.runner.transfer import to_device

Work = Callable[[Tensor, Shape], Sequence[Tensor]]  # from a step's buffer, to tensors with a row for each logit row
Compare = Callable[[Any], list[Any]]  # gives every rank's value

_STEPS_UNTIL_RETRY = 1000


class _Failure(NamedTuple):
    lasting: bool  # it was not for want of memory
    message: str


class Graphs:
    """A graph for each bucket. They are recorded all at once, and live and die together."""

    def __init__(
        self, device: torch.device, work: Work, buckets: Buckets, compare: Compare | None, warned: bool
    ) -> None:
        """With `compare` there are other ranks. Their collectives match only if all have the same graphs.

        If the user has been `warned` that a kernel was replaced, losing the graphs is part of that news.
        """
        self._warned = warned
        self._device, self._work, self._buckets, self._compare = device, work, buckets, compare
        self._wanted = buckets.shapes
        self._recorder: Recorder | None = None
        self._numbers: dict[Shape, int] = {}
        # All graphs use these, which so take memory only once, and hold nothing in the graphs' own.
        self._buffer = torch.empty(0)
        self._outputs: list[Tensor] = []
        self._patience, self._steps_to_wait = _STEPS_UNTIL_RETRY, 0

    @property
    def recorded(self) -> bool:
        return bool(self._numbers)

    def forgo(self) -> None:
        self._wanted = []

    def record(self) -> None:
        """Those that are missing, unless another thread's work is in the way. Call it while a caller waits."""
        if len(self._numbers) < len(self._wanted) and not self._steps_to_wait:
            recording(self._record)

    def run(self, packed: Packed) -> list[Tensor] | None:
        """The step's outputs, which the next step overwrites. `None` if it has to run eagerly."""
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        if self._recorder is None or (shape := self._buckets.of(packed.shape)) not in self._numbers:
            return None
        assert shape is not None
        values = torch.from_numpy(packed.buffer(shape)).pin_memory()
        self._buffer[: len(values)].copy_(values, non_blocking=True)
        self._recorder.replay(self._numbers[shape])
        return [output[: packed.shape.logit_rows] for output in self._outputs]

    def drop(self) -> None:
        """A tensor whose address the graphs hold is about to be replaced."""
        try:
            if self._recorder is not None:
                # The engine's stream. Waiting for the whole device is an error while another engine records.
                torch.cuda.default_stream(self._device).synchronize()
        finally:
            self._recorder, self._numbers, self._outputs = None, {}, []

    def _record(self, in_the_way: bool) -> None:
        if in_the_way and self._compare is None:  # ranks cannot give way to callers, whose timing differs
            return
        shapes = self._wanted
        while shapes and (failure := self._agreed(self._attempt(shapes))):
            self.drop()
            shapes = self._fewer(shapes, failure)

    def _attempt(self, shapes: list[Shape]) -> _Failure | None:
        """The largest come first, so that the others fit in the memory that those have used."""
        self.drop()
        warm = False
        try:
            self._buffer = torch.empty(max(each.size for each in shapes), dtype=torch.int32, device=self._device)
            for shape in shapes:
                self._warm_up(shape, max(each.logit_rows for each in shapes))
            warm = True
            torch.cuda.empty_cache()  # the allocator cannot give its cache back during a capture
            self._recorder = recorder = Recorder(self._device)
            self._numbers = {
                shape: recorder.record(functools.partial(self._step, shape, self._idle(shape))) for shape in shapes
            }
        except Exception as error:
            if not warm and self._compare is not None:
                raise  # unlike a capture, that ran collectives, in which the other ranks now wait
            return _Failure(not is_out_of_memory(error), str(error))
        return None

    def _warm_up(self, shape: Shape, rows: int) -> None:
        """Libraries load their kernels on first use, which they cannot do in a capture."""
        outputs = self._work(self._idle(shape), shape)
        self._outputs = self._outputs or [output.new_empty(rows, *output.shape[1:]) for output in outputs]

    def _idle(self, shape: Shape) -> Tensor:
        return self._buffer[: shape.size].copy_(to_device(idle_buffer(shape), self._device))

    def _step(self, shape: Shape, buffer: Tensor) -> None:
        for kept, output in zip(self._outputs, self._work(buffer, shape), strict=True):
            kept[: len(output)] = output

    def _agreed(self, own: _Failure | None) -> _Failure | None:
        return own if self._compare is None else max(filter(None, self._compare(own)), default=None)

    def _fewer(self, shapes: list[Shape], failure: _Failure) -> list[Shape]:
        if not failure.lasting:
            if not self._steps_to_wait:
                self._steps_to_wait, self._patience = self._patience, 2 * self._patience
                logging.getLogger("pagedllm").warning(
                    "pagedllm has no memory for all its CUDA graphs. It runs larger steps eagerly, and will try again."
                )
            return [shape for shape in shapes if 2 * shape.tokens <= shapes[0].tokens]
        self.forgo()
        if not self._warned:
            warnings.warn(
                f"pagedllm could not record a CUDA graph of this model, and runs it eagerly: {failure.message} "
                "enforce_eager=True spares the attempt.",
                stacklevel=1,
            )
        return []
