"""The tensors that hold the pages."""

import itertools

import numpy as np
import torch
from torch import Tensor

from pagedllm.models.paged_model import PagedModel
from pagedllm.runner.graphs import no_recording
from pagedllm.runner.transfer import to_device


def page_bytes(model: PagedModel, page_size: int, device: torch.device | None = None) -> int:
    """The size of one page over all layers, or those on `device`, with any padding that the kernels add."""
    meta = torch.device("meta")
    layers = [layer for layer in model.layers if device in (None, layer.device)]
    caches = (cache for layer in layers for cache in layer.new_cache(model.kernels, 1, page_size, meta))
    return sum(cache.untyped_storage().nbytes() for cache in caches)


class Pool:
    def __init__(self, model: PagedModel, page_size: int) -> None:
        self._model = model
        self._page_size = page_size
        self._page_bytes = page_bytes(model, page_size)
        self.pages = 0
        self.caches: list[tuple[Tensor, Tensor]] = []  # keys and values, for each attention call

    @property
    def bytes(self) -> int:
        return self.pages * self._page_bytes

    def grow(self, pages: int) -> None:
        """Make room for `pages`, a layer at a time, so that the old and the new pool never both exist."""
        if pages <= self.pages:
            return
        model = self._model
        for index, layer in enumerate(model.layers):
            grown = layer.new_cache(model.kernels, pages, self._page_size)
            if self.pages:
                for new, old in zip(grown, self.caches[index], strict=True):
                    new[: self.pages] = old
            self.caches[index : index + 1] = [grown]
        if self.pages and model.device.type == "cuda":
            with no_recording():
                torch.cuda.empty_cache()  # the old tensors fit nothing else, and other processes could use the room
        self.pages = pages

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Copy pages, each (from, to). All are read before any is written."""
        if pairs:
            sources, targets = to_device(np.array(pairs), self._model.device).T
            for cache in itertools.chain.from_iterable(self.caches):
                cache[targets.to(cache.device)] = cache[sources.to(cache.device)]

    def free(self) -> None:
        self.caches.clear()
        self.pages = 0
