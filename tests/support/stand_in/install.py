"""Putting the stand-in in the place of `torch.cuda`, and of the kernels' launches."""

import contextlib
import functools
import gc
import inspect
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import pagedllm_kernels
from pagedllm import devices
from pagedllm.runner import capture
from pagedllm_kernels.addresses import cell_of
from stand_in.card import Card, Watch
from stand_in.graph import Graph, Pool
from stand_in.programs import Decoder


def like(real):
    """The function may be called only as `real` may."""
    signature = inspect.signature(real)

    def decorate(function):
        @functools.wraps(function)
        def checked(*arguments, **named):
            signature.bind(*arguments, **named)
            return function(*arguments, **named)

        return checked

    return decorate


@contextlib.contextmanager
def installed(total=2**28, kernels=None):
    """Yields the card, and fails on leaving if it was misused. The `kernels` are Numba's, or interpreted Triton."""
    card = Card(total)
    with contextlib.ExitStack() as stack:

        def patch(owner, **values):
            for name, value in values.items():
                stack.enter_context(mock.patch.object(owner, name, value, create=name.startswith("_cuda")))

        def end_allocating(device, pool):
            card.thread.capture = None

        chosen = kernels or _numba_as_launches(card)
        patch(torch.cuda, **{name: like(getattr(torch.cuda, name))(each) for name, each in _functions(card).items()})
        patch(torch.cuda, Stream=_stream_class(card), CUDAGraph=_graph_class(card))
        patch(torch._C, _cuda_endAllocateToPool=end_allocating)
        patch(Tensor, **_tensor_methods(card))
        patch(devices, _GPU="cpu")
        patch(pagedllm_kernels, for_device=lambda device: chosen)
        stack.enter_context(mock.patch.dict(capture._spare_streams, clear=True))
        if kernels is not None:
            from triton.runtime.interpreter import InterpretedFunction

            run = InterpretedFunction.run
            patch(InterpretedFunction, run=lambda *given, **named: card.launch(run, given, named, runs=False))
        card.default_stream = torch.cuda.Stream()
        try:
            yield card
        finally:
            gc.collect()
    assert not card.misuses


def _functions(card):
    @contextlib.contextmanager
    def device(_):
        with contextlib.nullcontext() if card.thread.watched else Watch(card):
            card.thread.watched += 1
            try:
                yield
            finally:
                card.thread.watched -= 1

    @contextlib.contextmanager
    def stream(chosen):
        before, card.thread.stream = card.thread.stream, chosen
        try:
            yield
        finally:
            card.thread.stream = before

    def empty_cache():
        if card.capture is not None:
            card.fail("The allocator's cache was freed during a capture.")
        card.wait("empty_cache")
        card.memory.release()

    return {
        "device": device,
        "stream": stream,
        "current_stream": lambda device=None: card.stream,
        "default_stream": lambda device=None: card.default_stream,
        "is_bf16_supported": lambda including_emulation=True: True,
        "current_device": lambda: 0,
        "graph_pool_handle": Pool,
        "empty_cache": empty_cache,
        "synchronize": lambda device=None: card.wait("synchronize"),
        "mem_get_info": lambda device=None: (card.memory.free, card.memory.total),
        "memory_reserved": lambda device=None: card.memory.reserved,
    }


def _stream_class(card):
    real_stream, real_event = torch.cuda.Stream, torch.cuda.Event

    class Event:
        def __init__(self, stream):
            self.stream, self.clock, self.steps = stream, card.clock, card.steps

        @like(real_event.synchronize)
        def synchronize(self):
            if card.capture is not None:
                card.wait("Event.synchronize")
            card.stalls += self.clock > card.passed and self.steps == card.steps
            card.passed = max(card.passed, self.clock)

    class Stream:
        @like(real_stream.__new__)
        def __init__(self, device=None):
            self.follows = set()

        @like(real_stream.record_event)
        def record_event(self):
            return Event(self)

        @like(real_stream.wait_event)
        def wait_event(self, event):
            self.follows.add(event.stream)

        @like(real_stream.wait_stream)
        def wait_stream(self, stream):
            self.follows.add(stream)

        @like(real_stream.synchronize)
        def synchronize(self):
            card.wait("Stream.synchronize")

    return Stream


def _graph_class(card):
    real = torch.cuda.CUDAGraph

    class CUDAGraph:
        graph = None

        @like(real.capture_begin)
        def capture_begin(self, pool=None, capture_error_mode="global"):
            if card.stream is card.default_stream or card.capture is not None:
                card.fail("A capture needs a stream of its own.")
            if capture_error_mode != "thread_local":
                card.fail("Other threads' work would break this capture.")
            if pool is not None and pool.bytes and not pool.graphs:
                card.fail("A pool was used again after all its graphs had gone.")
            card.thread.capture = self.graph = Graph(card, pool or Pool(), card.stream)
            card.generator_broken = True
            weakref.finalize(self, self.graph.destroy)

        @like(real.capture_end)
        def capture_end(self):
            if self.graph is None or card.capture is not self.graph:
                raise RuntimeError("Capture must end on the same stream it began on.")
            if self.graph.broken:  # as torch 2.11 does, it leaves the allocator and the generator capturing
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            card.thread.capture, card.generator_broken = None, False

        @like(real.replay)
        def replay(self):
            if self.graph.broken or card.capture is not None:
                card.fail("A graph was replayed that is not whole, or during a capture.")
            card.clock, card.steps = card.clock + 1, card.steps + 1
            card.streams_used.add(card.stream)
            watched, card.thread.watched = card.thread.watched, 0
            try:
                with _disable_current_modes():
                    self.graph.replay()
            finally:
                card.thread.watched = watched

    return CUDAGraph


def _tensor_methods(card):
    def reading(name):
        real = getattr(Tensor, name)

        def read(tensor, *arguments, **named):
            if hasattr(tensor, "filled_after"):
                if card.passed <= tensor.filled_after:
                    card.fail("A copy was read on the host before it had arrived.")
            elif card.thread.watched:
                card.wait(name)
            return real(tensor, *arguments, **named)

        return read

    def pin_memory(tensor):
        if card.capture is not None:
            card.fail("A graph would copy from pinned memory that has long been freed.")
        return card.launch(torch.clone, (tensor,), {})

    return {name: reading(name) for name in ("tolist", "numpy", "cpu")} | {
        "pin_memory": pin_memory,
        "record_stream": lambda tensor, stream: None,
    }


def _numba_as_launches(card):
    """The CPU's kernels, each as opaque as a launch, and far faster than the interpreter."""
    from pagedllm_kernels import cpu

    def launched(function, product=False):
        return lambda *arguments, **named: card.launch(function, arguments, named, product, follows=True)

    def sample(logits, draws, marks, allowed):
        for table in (marks, allowed):
            cell_of(table)
        return launched(cpu.sample)(logits, draws, marks, allowed)

    names = ("write_kv", "paged_attention", "linear", "expert_linear")
    launches = {name: launched(getattr(cpu, name)) for name in names}
    decoder = functools.partial(Decoder, launched)
    return SimpleNamespace(**vars(cpu) | launches | {"Decoder": decoder, "sample": sample, "WAITING": frozenset()})
