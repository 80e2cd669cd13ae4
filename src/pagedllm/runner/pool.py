"""The tensors that hold the pages, and the states of recurrent layers."""

import itertools

import numpy as np
import torch
from torch import Tensor

from pagedllm.devices import is_gpu
from pagedllm.errors import PoolGrowthError
from pagedllm.models.layers.attention import Past
from pagedllm.models.paged_model import PagedModel
from pagedllm.models.placement import token_bytes
from pagedllm.runner.capture_lock import without_recording
from pagedllm.runner.transfer import to_device
from pagedllm.step import BLANK, Changes, SavedState
from pagedllm_kernels.addresses import cell_of, take_over


def is_out_of_memory(error: BaseException) -> bool:
    # torch's allocators for the CPU and for Apple's GPUs, and cuBLAS, have no error type of their own.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    worded = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError | PoolGrowthError)


def release_cached_memory() -> None:
    without_recording(torch.cuda.empty_cache)


def page_bytes(model: PagedModel, page_size: int, device: torch.device | None = None) -> int:
    """The size of one page over all shelves, or those on `device`."""
    shelves = [shelf for shelf in model.placement.shelves if device in (None, shelf.device)]
    return page_size * sum(sum(token_bytes(shelf, model.kernels)) for shelf in shelves)


class Pool:
    def __init__(self, model: PagedModel, page_size: int) -> None:
        self._model = model
        self._page_size = page_size
        self.limit = self.pages = self.slots = 0
        self._left_behind = 0  # pages of earlier sizes, which torch's allocator still holds
        self._cells: list[Tensor] = []  # through which graphs find the caches, wherever those now lie
        self._shelves: list[list[Tensor]] = []  # keys and values, each `[pages, bytes]`
        self._states: dict[str, list[Tensor]] = {}
        self.past = Past([], self._states)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for held in (*self._shelves, *self._states.values()) for tensor in held)

    def apply(self, changes: Changes, slots: int) -> None:
        try:
            self.grow(changes.pool_pages)
            self.grow_states(slots)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise PoolGrowthError(f"The KV pool could not grow to {changes.pool_pages:,} pages: {error}") from error
            raise
        self._copy(changes.copies, list(itertools.chain(*self._shelves)) if changes.copies else [])
        if changes.states:
            states = list(itertools.chain(*self._states.values()))
            self._copy([(source, seat) for seat, source in changes.states.items() if source != BLANK], states)
            if blank := [seat for seat, source in changes.states.items() if source == BLANK]:
                seats = to_device(np.array(blank), self._model.device)
                for state in states:
                    state.index_fill_(0, seats.to(state.device), 0)

    def grow(self, pages: int) -> None:
        """Make room for `pages`, a shelf at a time, so that the old and the new pool never both exist."""
        if pages <= self.pages:
            return
        model = self._model
        self.past.caches.clear()
        for index, shelf in enumerate(model.placement.shelves):
            widths = [self._page_size * size for size in token_bytes(shelf, model.kernels)]
            grown = [torch.empty(pages, width, dtype=torch.uint8, device=shelf.device) for width in widths]
            if self.pages:
                for part, new in enumerate(grown):
                    new[: self.pages] = self._shelves[index][part]
            self._shelves[index : index + 1] = [grown]
        self._left_behind += self.pages
        # Giving them back waits for the device, so they stay for as long as the limit has room for them.
        if is_gpu(model.device) and self._left_behind and self._left_behind + pages > self.limit:
            release_cached_memory()
            self._left_behind = 0
        self.pages = pages
        for layer, (table, index, part) in zip(model.layers, model.placement.places, strict=True):
            rows = pages * model.placement.parts[table]
            likes = layer.new_cache(model.kernels, rows, self._page_size, torch.device("meta"))
            keys, values = (
                raw.view(like.dtype).as_strided(like.shape, like.stride())[part:]
                for raw, like in zip(self._shelves[index], likes, strict=True)
            )
            self.past.caches.append((keys, values))
        caches = list(itertools.chain(*self.past.caches)) if is_gpu(model.device) else []
        self._cells = self._cells or [cell_of(cache) for cache in caches]
        for cell, cache in zip(self._cells, caches, strict=True):
            take_over(cell, cache)

    def free(self) -> None:
        self.past.caches.clear()
        self._shelves.clear()
        self._states.clear()
        self._left_behind += self.pages
        self.pages = self.slots = 0

    def grow_states(self, slots: int) -> None:
        if slots <= self.slots:
            return
        for mixer in self._model.mixers:
            grown = [spec.zeros(slots + 1) for spec in mixer.states]
            for new, old in zip(grown, self._states.get(mixer.name, ()), strict=False):
                new[: self.slots] = old[:-1]
            self._states[mixer.name] = grown
        self.slots = slots

    def new_rows(self, pages: int) -> Tensor:
        """`[pages, bytes]`: room for pages, each with its keys and values on all shelves end to end."""
        width = sum(part.shape[1] for part in itertools.chain(*self._shelves))
        return torch.empty(pages, width, dtype=torch.uint8, device=self._model.device)

    def read(self, pages: np.ndarray) -> Tensor:
        """A copy, as in `new_rows`."""
        index, device = self._index(pages), self._model.device
        parts = [part.index_select(0, index.to(part.device)).to(device) for part in self._in_words()]
        return torch.cat(parts, 1).view(torch.uint8)

    def write(self, pages: np.ndarray, rows: Tensor) -> None:
        index, parts = self._index(pages), self._in_words()
        for part, new in zip(parts, rows.view(torch.int64).split([part.shape[1] for part in parts], 1), strict=True):
            part.index_copy_(0, index.to(part.device), new.to(part.device))

    def save_state(self, saved: SavedState) -> None:
        rows, state = self.new_rows(len(saved.pages)), self._bytes_of(saved.seat)
        torch.cat([part.to(rows.device) for part in state], out=rows.view(-1)[: sum(map(len, state))])
        self.write(np.array(saved.pages), rows)

    def restore_state(self, saved: SavedState) -> None:
        held, state = self.read(np.array(saved.pages)).view(-1), self._bytes_of(saved.seat)
        for part, old in zip(state, held[: sum(map(len, state))].split(list(map(len, state))), strict=True):
            part.copy_(old)

    def _bytes_of(self, seat: int) -> list[Tensor]:
        """Views of its states. The widest dtype comes first, so that no number lies across two pages."""
        states = sorted(itertools.chain(*self._states.values()), key=lambda state: -state.itemsize)
        return [state[seat].view(-1).view(torch.uint8) for state in states]

    def _in_words(self) -> list[Tensor]:
        """Indexing takes as long for a byte as for eight."""
        return [part.view(torch.int64) for part in itertools.chain(*self._shelves)]

    def _index(self, pages: np.ndarray) -> Tensor:
        return to_device(pages.astype(np.int64), self._model.device)

    def _copy(self, pairs: list[tuple[int, int]], tensors: list[Tensor]) -> None:
        """Copy rows, each (from, to). All are read before any is written."""
        if pairs:
            sources, targets = to_device(np.array(pairs), self._model.device).T
            for tensor in tensors:
                tensor.index_copy_(0, targets.to(tensor.device), tensor.index_select(0, sources.to(tensor.device)))
