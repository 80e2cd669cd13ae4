"""What a runner keeps for each running request, from step to step."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from pagedllm.devices import is_gpu
from pagedllm.runner.sampler import SETTINGS, settings_of
from pagedllm.runner.transfer import to_device
from pagedllm.step import Changes


class Seats:
    def __init__(self, device: torch.device, parts: Sequence[int] = (1,), size: tuple[int, int] = (1, 1)) -> None:
        """For each table, the layers see a page as so many `parts`.

        `size` is how many seats, and places in each, there are at first.
        """
        self._device = device
        self._shares_memory = device.type == "cpu" and not is_gpu(device)
        self._parts = np.array(parts, np.int32)
        self.settings = np.zeros(0, SETTINGS)
        self.first_passes, self.shifts, self.adapters = np.zeros((3, 0), np.int32)
        self.any_shifted = False
        self.pages = np.zeros((len(parts), 0, 0), np.int32)  # `[tables, seats, places]`
        self.device_pages = torch.zeros(0)
        self.last_drawn = torch.zeros(1, dtype=torch.int32, device=device)  # the last is for rows of no seat
        self._grow(*size)

    def apply(self, changes: Changes, before_growing: Callable[[], None] = lambda: None) -> None:
        seats, indices, pages = np.frombuffer(changes.pages, np.int32).reshape(-1, 3).T
        places, tables = np.divmod(indices, len(self._parts))
        needed = max([seating.seat for seating in changes.seatings], default=0), int(places.max(initial=0))
        sizes = list(zip(self.pages.shape[1:], needed, strict=True))
        if any(last >= had for had, last in sizes):
            before_growing()
            self._grow(*(max(had, 1 << last.bit_length()) for had, last in sizes))
        for seating in changes.seatings:
            self.settings[seating.seat] = settings_of(seating)
            self.first_passes[seating.seat] = seating.first_pass
            self.shifts[seating.seat], self.adapters[seating.seat] = seating.shift, seating.adapter
            self.any_shifted |= seating.shift != 0
        self.pages[tables, seats, places] = pages * self._parts[tables]
        if len(pages) and not self._shares_memory:
            # Read back, since a seat may have changed hands twice, and equal indices must carry equal values.
            flat = np.ravel_multi_index((tables, seats, places), self.pages.shape)
            index, values = to_device(np.array([flat, self.pages[tables, seats, places]]), self._device)
            self.device_pages.view(-1).index_copy_(0, index, values.int())

    def _grow(self, seats: int, width: int) -> None:
        more = seats - len(self.settings)
        self.settings = np.concatenate((self.settings, np.zeros(more, SETTINGS)))
        self.first_passes, self.shifts, self.adapters = np.pad(
            [self.first_passes, self.shifts, self.adapters], ((0, 0), (0, more))
        )
        self.pages = np.pad(self.pages, ((0, 0), (0, more), (0, width - self.pages.shape[2])))
        self.device_pages = torch.from_numpy(self.pages).to(self._device, copy=not self._shares_memory)
        self.last_drawn = torch.cat((self.last_drawn, self.last_drawn.new_zeros(more)))
