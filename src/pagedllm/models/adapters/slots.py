"""Room on the device for the adapters that we load. Graphs hold its addresses, so adapters are copied in."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from pagedllm.models.adapters.checkpoint import Checkpoint
from pagedllm.models.adapters.places import Place
from pagedllm_kernels import Adapter


class Room(NamedTuple):
    """What a shadow's slots are to hold."""

    slots: int
    ranks: Mapping[str, int]  # by the linear's name
    least_rank: int = 0  # on the linears of every layer, too

    @property
    def is_wanted(self) -> bool:
        return bool(self.ranks or self.least_rank)


class Slots:
    """They serve one engine, on its thread."""

    def __init__(self, places: Mapping[str, Place], room: Room, first_number: int, dtype: torch.dtype) -> None:
        """`dtype` is the model's."""
        # Reading adapters bounds a step, so they take the model's bf16, as in vLLM. A young one is too small for fp16.
        dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self._held = dict.fromkeys(range(first_number, first_number + room.slots), b"")  # least recently used first
        self._first = first_number
        self.adapters = {
            name: [_empty(place, rank, number, dtype) for number in self._held]
            for name, place in places.items()
            if (rank := max(room.ranks.get(name, 0), room.least_rank if _is_usual(name, place) else 0))
        }

    def fit(self, checkpoint: Checkpoint) -> bool:
        return all(
            name in self.adapters and len(down) <= len(self.adapters[name][0].down)
            for name, (down, _, _) in checkpoint.factors.items()
        )

    def take(self, checkpoint: Checkpoint, in_use: Collection[int]) -> int | None:
        """The number of a slot that holds it. `None` if all are `in_use` for others."""
        number = next((number for number, key in self._held.items() if key == checkpoint.key), None)
        if number is None:
            if (number := next((number for number in self._held if number not in in_use), None)) is None:
                return None
            self._held[number] = b""  # in case the copy fails
            self._fill(number - self._first, checkpoint)
        del self._held[number]
        self._held[number] = checkpoint.key
        return number

    @torch.inference_mode()
    def _fill(self, index: int, checkpoint: Checkpoint) -> None:
        for name, adapters in self.adapters.items():
            slot, rank = adapters[index], 0
            if name in checkpoint.factors:
                down, up, scale = checkpoint.factors[name]
                slot.down[: (rank := len(down))].copy_(down)
                slot.up[:, :rank].copy_(up.to(slot.up.device, torch.float32) * scale)
            if rank < len(slot.down):
                slot.down[rank:].zero_()
                slot.up[:, rank:].zero_()


def _empty(place: Place, rank: int, number: int, dtype: torch.dtype) -> Adapter:
    """On a CPU it takes no memory until it is filled."""
    shapes = (rank, place.depth), (place.columns, rank)
    down, up = (torch.empty(shape, dtype=dtype, device=place.device) for shape in shapes)
    return Adapter(down, up, 1.0, number=number, pinned=True)


def _is_usual(name: str, place: Place) -> bool:
    """Room on latent attention's expansion would make its pages hold whole heads."""
    return not place.in_head and any(map(str.isdigit, name.split("."))) and not name.endswith(".kv_b_proj")
