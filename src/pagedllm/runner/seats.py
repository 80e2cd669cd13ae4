"""What a runner keeps for each running request, from step to step."""

from collections.abc import Callable

import numpy as np
import torch

from pagedllm.runner.sampler import SETTINGS, settings_row
from pagedllm.runner.transfer import to_device
from pagedllm.step import Changes


class Seats:
    def __init__(self, device: torch.device, ample: bool = False) -> None:
        """`ample` starts them large enough for most loads, where growing would cost the graphs that use them."""
        self._device = device
        self.settings = np.zeros(0, SETTINGS)
        self.pages = np.zeros((0, 0), np.int32)  # the page table, `[seats, pages]`
        self.device_pages = torch.zeros(0)
        self.last_drawn = torch.zeros(0, dtype=torch.int32, device=device)
        self._grow(*((256, 512) if ample else (1, 1)))

    def apply(self, changes: Changes, before_growing: Callable[[], None] = lambda: None) -> None:
        seats, places, pages = np.frombuffer(changes.pages, np.int32).reshape(-1, 3).T
        height = max([seating.seat for seating in changes.seatings], default=0)
        width = int(places.max(initial=0))
        if height >= len(self.pages) or width >= self.pages.shape[1]:
            before_growing()
            self._grow(
                *(max(had, 1 << last.bit_length()) for had, last in zip(self.pages.shape, (height, width), strict=True))
            )
        for seating in changes.seatings:
            self.settings[seating.seat] = settings_row(seating)
        self.pages[seats, places] = pages
        if len(pages) and self._device.type != "cpu":
            # Read back, since a seat may have changed hands twice, and equal indices must carry equal values.
            sent = np.array([seats.astype(np.int64) * self.pages.shape[1] + places, self.pages[seats, places]])
            index, values = to_device(sent, self._device)
            self.device_pages.view(-1).index_copy_(0, index, values.int())

    def _grow(self, seats: int, width: int) -> None:
        more = seats - len(self.pages)
        self.settings = np.concatenate((self.settings, np.zeros(more, SETTINGS)))
        self.pages = np.pad(self.pages, ((0, more), (0, width - self.pages.shape[1])))
        self.device_pages = torch.from_numpy(self.pages).to(self._device)
        self.last_drawn = torch.cat((self.last_drawn, self.last_drawn.new_zeros(more)))
