"""What a runner keeps for each running request, from step to step."""

import numpy as np
import torch

from pagedllm.runner.sampler import SETTINGS, settings_row
from pagedllm.runner.transfer import to_device
from pagedllm.step import Changes

# A GPU's graphs hold these tensors' addresses, so growing them is costly, and they start large enough for most.
_SEATS, _PAGES = 256, 512


class Seats:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.settings = np.zeros(0, SETTINGS)
        self.pages = np.zeros((0, 0), np.int32)  # the page table, `[seats, pages]`
        self.device_pages = torch.zeros(0)
        self.last_drawn = torch.zeros(0, dtype=torch.int32, device=device)
        self._grow(_SEATS, _PAGES)

    def must_grow(self, changes: Changes) -> bool:
        return self._size_for(changes) != self.pages.shape

    def apply(self, changes: Changes) -> None:
        pages = changes.pages
        if self.must_grow(changes):
            self._grow(*self._size_for(changes))
        for seating in changes.seatings:
            self.settings[seating.seat] = settings_row(seating)
        if pages:
            stride = self.pages.shape[1]
            places = [seat * stride + first + n for seat, first, new in pages for n in range(len(new))]
            self.pages.put(places, np.frombuffer(b"".join([new for _, _, new in pages]), np.int32))
            if self._device.type != "cpu":
                # Read back, since a seat may have changed hands twice, and equal indices must carry equal values.
                index, values = to_device(np.array([places, self.pages.take(places)]), self._device)
                self.device_pages.view(-1).index_copy_(0, index, values.int())

    def _size_for(self, changes: Changes) -> tuple[int, int]:
        seats, width = self.pages.shape
        while any(seating.seat >= seats for seating in changes.seatings):
            seats *= 2
        while any(first + len(new) > width for _, first, new in changes.pages):
            width *= 2
        return seats, width

    def _grow(self, seats: int, width: int) -> None:
        more = seats - len(self.pages)
        self.settings = np.concatenate((self.settings, np.zeros(more, SETTINGS)))
        self.pages = np.pad(self.pages, ((0, more), (0, width - self.pages.shape[1])))
        self.device_pages = torch.from_numpy(self.pages).to(self._device)
        self.last_drawn = torch.cat((self.last_drawn, self.last_drawn.new_zeros(more)))
