"""What the stand-in knows, and how it watches each operation."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stand_in.graph import Workspace, tensors_in
from stand_in.memory import Memory

_WAITING = {"item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "one_hot", "unique_dim", "bincount"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum"}


class _Thread(threading.local):
    stream = capture = None
    watched = 0


class Card:
    def __init__(self, total=2**28):
        self.memory = Memory(total)
        self.thread = _Thread()
        self.misuses = []
        self.waits = []  # for all that is queued, as opposed to an event
        self.workspaces = {}
        self.clock = 0  # counts launches
        self.passed = -1  # the latest time that the host has waited for
        self.steps = 0  # graphs replayed
        self.stalls = 0  # waits for an event with no graph queued behind it
        self.streams_used = set()
        self.generator_broken = False
        self.default_stream = None

    @property
    def capture(self):
        return self.thread.capture

    @property
    def stream(self):
        return self.thread.stream or self.default_stream

    def load(self, model):
        for tensor in (*model.parameters(), *model.buffers()):
            self.memory.take(tensor.untyped_storage())
        return model

    def fail(self, message):
        self.misuses.append(message)
        raise RuntimeError(message)

    def wait(self, cause):
        if self.capture is not None:
            self.capture.broken = True
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")
        self.waits.append(cause)
        self.passed = self.clock

    def launch(self, function, arguments, named, product=False, follows=False, runs=True):
        """One operation of torch's, or one of our kernels. Unless it `runs`, a capture only notes it."""
        watched, self.thread.watched, capture = self.thread.watched, 0, self.capture
        try:
            with _disable_current_modes():
                result = function(*arguments, **named) if runs or capture is None else None
                self._note(function, arguments, named, result, product, follows)
                return result
        finally:
            self.thread.watched = watched

    def _note(self, function, arguments, named, result, product, follows):
        capture = self.capture
        self.clock += 1
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((arguments, named))}
        results = dict(enumerate(tensors_in(result)))
        new = {n: x for n, x in results.items() if x.untyped_storage().data_ptr() not in given and not x.is_meta}
        for tensor in new.values():
            (capture or self.memory).take(tensor.untyped_storage())
        if product:
            workspace = self.workspaces.setdefault(self.stream, Workspace(capture and capture.pool))
        if capture is None:
            return
        if product:
            capture.workspaces.add(workspace)
        if "lift_fresh" in str(function):  # a number from Python
            capture.take(result.untyped_storage())
        elif "empty" in str(function):  # it launches nothing
            return
        elif new or not hasattr(function, "_schema") or function._schema.is_mutable:
            capture.add(function, arguments, named, new, follows)


class Watch(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, name, named = self.card, op.overloadpacket.__name__, dict(kwargs or {})
        if card.capture is None:
            card.streams_used.add(card.stream)
        if named.pop("pin_memory", False):
            pinned = op(*args, **named)
            pinned.filled_after = card.clock
            return pinned
        if name in ("index", "index_put_", "index_put"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = name in _WAITING or bool(_WAITING_TAGS & set(op.tags)) or (name == "where" and len(args) == 1)
        if waits:
            card.wait(name)
        return card.launch(op, args, named, product=name in _PRODUCTS)
