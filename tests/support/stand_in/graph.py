"""A CUDA graph: a list of launches with raw addresses, and all that Python decided left as it was."""

import dataclasses
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from pagedllm_kernels.addresses import cell_of
from stand_in.memory import at


class Pool:
    def __init__(self):
        self.bytes = self.graphs = 0


class Workspace:
    """cuBLAS keeps one for each stream. It lies in a graph's `pool` if a capture was the first to need it."""

    def __init__(self, pool):
        self.pool, self.freed = pool, False


class Followed(NamedTuple):
    """An argument that the kernel reaches through its cell."""

    cell: Tensor
    like: Tensor


class Graph:
    def __init__(self, card, pool, stream):
        self.card, self.pool, self.stream = card, pool, stream
        self.broken = False
        self.workspaces = set()
        self._launches = []
        self._own = {}  # the storages that the capture allocated
        self._bytes = 0
        self._borrowed = {}
        self._follows = False
        pool.graphs += 1
        if pool not in card.memory.pools:
            card.memory.pools.append(pool)

    def take(self, storage):
        """The allocator's cache is out of reach during a capture."""
        if storage.data_ptr() not in self._own:
            self._bytes += storage.nbytes()
            self.card.memory.require(self._bytes - self.pool.bytes)
            self._own[storage.data_ptr()], self.pool.bytes = storage, max(self.pool.bytes, self._bytes)

    def add(self, function, arguments, named, outputs, follows=False):
        """`outputs` gives, by its place in the result, each tensor that is new. A kernel `follows` cells."""
        given = _mapped((arguments, named), lambda tensor: self._raw(tensor, follows), {})
        self._launches.append((function, given, {n: self._raw(x, False) for n, x in outputs.items()}, follows))

    def replay(self):
        for storage, name in self._borrowed.values():
            if storage() is None:
                self.card.fail(f"A graph was replayed after its memory was freed: {name}.")
        if any(space.freed and space.pool is not self.pool for space in self.workspaces):
            self.card.fail("A graph was replayed after its cuBLAS workspace was freed.")
        for function, given, outputs, follows in self._launches:
            arguments, named = _mapped(given, self._found, {}) if follows else given
            results = tensors_in(function(*arguments, **named))
            for place, output in outputs.items():
                output.copy_(results[place])

    def destroy(self):
        if self.card.capture is not None and self.card.capture is not self:
            self.card.misuses.append("A graph was destroyed during a capture.")
        self.pool.graphs -= 1
        if (workspace := self.card.workspaces.pop(self.stream, None)) is not None:
            workspace.freed = True

    def _raw(self, tensor, follows):
        if follows and "_pagedllm_cell" in vars(tensor):
            like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            return Followed(self._raw(cell_of(tensor), False), like)
        if not tensor.numel():
            return torch.empty_like(tensor)
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._own:
            self._borrowed[id(storage)] = weakref.ref(storage), f"{tensor.dtype} of {list(tensor.shape)}"
        size = storage.data_ptr() + storage.nbytes() - tensor.data_ptr()
        return at(tensor.data_ptr(), size, tensor.dtype, tensor.shape, tensor.stride())

    def _found(self, value):
        if not isinstance(value, Followed):
            return value
        address, like = int(value.cell), value.like
        if not address:
            return torch.empty(0, *like.shape[1:], dtype=like.dtype)
        if not (size := self.card.memory.bytes_from(address)):
            self.card.fail("A graph followed a cell to memory that was freed.")
        rows = size // like.element_size() // like.stride(0)
        return at(address, size, like.dtype, (rows, *like.shape[1:]), like.stride())


def tensors_in(value):
    found = []
    _mapped(value, found.append, {})
    return found


def _mapped(value, change, seen):
    """Equal objects stay the same object, as the kernels' contract has it for layouts."""
    if not (isinstance(value, Tensor | tuple | list | dict) or dataclasses.is_dataclass(value)):
        return value
    if id(value) not in seen:
        if isinstance(value, Tensor | Followed):
            mapped = change(value)
        elif isinstance(value, dict):
            mapped = {key: _mapped(item, change, seen) for key, item in value.items()}
        elif isinstance(value, tuple | list):
            items = [_mapped(item, change, seen) for item in value]
            mapped = type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        else:
            mapped = type(value)(*(_mapped(getattr(value, f.name), change, seen) for f in dataclasses.fields(value)))
        seen[id(value)] = value, mapped
    return seen[id(value)][1]
