"""A card's memory, as torch's caching allocator hands it out."""

import ctypes
import weakref

import torch


class Memory:
    def __init__(self, total):
        self.total = total
        self.foreign = 0  # taken by other processes
        self.blocks = {}  # the size of each live one, by address
        self.allocated = self.cached = 0
        self.pools = []  # the graphs' own, each with its `bytes` and its live `graphs`

    @property
    def reserved(self):
        return self.allocated + self.cached + sum(pool.bytes for pool in self.pools)

    @property
    def free(self):
        return self.total - self.foreign - self.reserved

    def take(self, storage):
        if (size := storage.nbytes()) and storage.data_ptr() not in self.blocks:
            if size > self.cached + self.free:
                self.release()
            self.require(size - self.cached)
            self.blocks[storage.data_ptr()] = size
            self.allocated, self.cached = self.allocated + size, max(0, self.cached - size)
            weakref.finalize(storage, self._give_back, storage.data_ptr())

    def require(self, size):
        if size > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")

    def release(self):
        self.cached = 0
        self.pools = [pool for pool in self.pools if pool.graphs]

    def bytes_from(self, address):
        """To the end of the live block that holds it; zero if none does."""
        ends = (start + size - address for start, size in list(self.blocks.items()) if 0 <= address - start < size)
        return self.blocks.get(address) or next(ends, 0)

    def _give_back(self, address):
        size = self.blocks.pop(address)
        self.allocated, self.cached = self.allocated - size, self.cached + size


def at(address, size, dtype, shape, strides):
    """A tensor that does not own its memory, as a graph does not."""
    raw = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    return raw[: size - size % dtype.itemsize].view(dtype).as_strided(shape, strides)
